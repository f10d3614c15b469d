"""A long video as HLS (RFC 8216), for players on any origin. The token in the link stands in for a key.

Segments pass through the API. A growing playlist may not change the addresses that it has listed, which rules out
signed links; and a redirect would need CORS rules on a bucket that may not be the farm's to configure.
"""

from flask import Response
from flask_openapi import APIBlueprint
from pydantic import Field

from farm.server.jobs import records
from farm.server.jobs.present import token_is_valid
from farm.spec.errors import Forbidden
from farm.spec.limits import FRAMES
from farm_api import slots
from farm_api.context import farm
from farm_api.downloads import file_reply
from farm_api.errors import RESPONSES
from farm_api.params import ById, Param
from farm_api.playlist import playlist_reply

routes = APIBlueprint("hls", __name__, url_prefix="/v1", abp_tags=[{"name": "stream"}], abp_responses=RESPONSES)


class Token(Param):
    token: str


class SegmentPath(ById):
    part: int = Field(ge=0, le=FRAMES)


@routes.after_request
def _allow_any_origin(response: Response) -> Response:
    response.headers["Access-Control-Allow-Origin"] = "*"
    response.headers["Access-Control-Allow-Headers"] = "Range"
    return response


def _admit(job_id: str, token: str) -> bool:
    """Check the token, and count the request as the job's account's. Returns whether the job has ended."""
    with farm().db.read() as tx:
        job = records.stream_access(tx, job_id)
    if job is None or not token_is_valid(job.link_secret, job_id, token):
        raise Forbidden("This link has expired or is wrong. Read the job again for a new stream_url.", "token")
    slots.admit(job.account_id)
    return job.ended


@routes.get("/jobs/<id>/stream.m3u8", responses={200: None})
def playlist(path: ById, query: Token) -> Response:
    """The playlist, which grows as the job renders"""
    return playlist_reply(path.id, query.token, ended=_admit(path.id, query.token))


@routes.get("/jobs/<id>/segments/<int:part>.ts", responses={200: None})
def segment(path: SegmentPath, query: Token) -> Response:
    """One segment of the stream"""
    _admit(path.id, query.token)
    return file_reply(path.id, "stream", path.part, "video/mp2t")
