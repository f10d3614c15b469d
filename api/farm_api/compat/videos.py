"""/v1/videos. A video is a job, under the same id."""

from datetime import datetime
from typing import Annotated, Any, Literal

from flask import Response, redirect
from pydantic import BeforeValidator, Field
from werkzeug import Response as Redirect

from farm.server.jobs.records import Selection
from farm.spec.errors import NotFound
from farm.spec.job import Failure, Job
from farm.spec.request import JobRequest
from farm.spec.request_id import REQUEST_ID_HEADER
from farm.spec.values import Value, refused
from farm_api import ending, forms
from farm_api.compat import submitting
from farm_api.compat.dialect import Dialect, dialect_routes
from farm_api.compat.references import Reference, refuse_other_uploads, source_of
from farm_api.context import caller, reply
from farm_api.downloads import file_reply
from farm_api.job_reads import JobListing, job_of, output_of
from farm_api.params import ById, Once, Paging, Submission, WhichOutput
from farm_api.replies import json_listing, streamed

routes = dialect_routes("videos")

ReferenceField = Annotated[Reference | str | None, BeforeValidator(forms.as_json_value)]
VideoStatus = Literal["queued", "in_progress", "completed", "failed"]
STATUSES: dict[str, VideoStatus] = {"queued": "queued", "running": "in_progress", "succeeded": "completed"}
CANCELED = Failure(code="canceled", message="The job was canceled.")


class NewVideo(Dialect):
    input_reference: ReferenceField = Field(None, description="A picture to start from, or a video to go on from.")
    image_reference: ReferenceField = None
    video_reference: ReferenceField = None
    reference_url: str | None = None

    def translated(self) -> JobRequest:
        fields = ("input_reference", "image_reference", "video_reference", "reference_url")
        refuse_other_uploads(*fields)
        given = {field: found for field in fields if (found := source_of(field, getattr(self, field)))}
        if len(given) > 1:
            raise refused([*given][1], f"Give only one of {' and '.join(given)}.")
        model = self.find_model()
        if model.card and model.card.kind != "video":
            raise refused("model", f"{model.name} makes no video. GET /v1/models lists the others.")
        inputs = {}
        for field, source in given.items():
            is_video = source.is_video or field == "video_reference"
            inputs["video" if is_video else "image"] = source.address
        return self.to_request(model, inputs, format=self.format or "mp4")


class Video(Value):
    id: str
    object: Literal["video"]
    model: str
    status: VideoStatus
    progress: int
    prompt: str | None
    size: str
    seconds: str
    created_at: int
    completed_at: int | None
    expires_at: int | None
    error: Failure | None
    url: str | None


class Videos(Value):
    object: Literal["list"]
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Deleted(Value):
    id: str
    object: Literal["video.deleted"]
    deleted: bool


class VideoPaging(Paging):
    order: Literal["asc", "desc"] = "desc"


class WhichContent(WhichOutput):
    variant: Literal["video", "thumbnail"] = "video"


def _unix(moment: datetime | None) -> int | None:
    return int(moment.timestamp()) if moment else None


def _seconds(known: dict[str, Any]) -> float | None:
    if known.get("seconds"):
        return float(known["seconds"])
    if known.get("scenes"):
        return float(sum(scene["seconds"] for scene in known["scenes"]))
    if "num_frames" in known and "fps" in known:
        return float(known["num_frames"] / known["fps"])
    return None


def _video(job: Job) -> Video:
    """A job in the dialect. Size and length are empty until they are known: a model's defaults come with its card."""
    known = job.request
    if job.outputs:
        known = known | job.outputs[0].model_dump(exclude_none=True)
    seconds = _seconds(known)
    return Video(
        id=job.id,
        object="video",
        model=job.model,
        status=STATUSES.get(job.status, "failed"),
        progress=100 if job.outputs else int(job.progress.fraction * 100),
        prompt=known.get("prompt"),
        size=f"{known['width']}x{known['height']}" if known.keys() >= {"width", "height"} else "",
        seconds=f"{seconds:g}" if seconds else "",
        created_at=int(job.created_at.timestamp()),
        completed_at=_unix(job.finished_at),
        expires_at=_unix(job.expires_at),
        error=CANCELED if job.status == "canceled" else job.error,
        url=job.outputs[0].url if job.outputs else None,
    )


@routes.post("/videos", responses={200: Video})
def create_video(body: NewVideo, header: Once) -> Response:
    """Submit a video, as JSON or as a form"""
    return reply(_video(submitting.submit(body.translated(), header)))


@routes.post("/videos/sync", responses={200: {"description": "The file", "content": {"video/mp4": {}}}, 202: Job})
def render_video(body: NewVideo, header: Submission) -> Response:
    """Submit a video, and answer with its file"""
    if body.n > 1:
        raise refused("n", "This route answers with one file. POST /v1/videos makes several.")
    job = submitting.rendered(body.translated(), header)
    response = file_reply(job.id, "output", 0, job.outputs[0].content_type)
    response.headers[REQUEST_ID_HEADER] = job.id
    return response


@routes.get("/videos", responses={200: Videos})
def list_videos(query: VideoPaging) -> Response:
    """List the jobs of video models"""
    selection = Selection(caller().account_id, videos_only=True, oldest_first=query.order == "asc")
    jobs = JobListing(selection, query.limit, query.after)

    def other_fields() -> dict[str, object]:
        return {"object": "list", "first_id": jobs.first_id, "last_id": jobs.last_id, "has_more": jobs.has_more}

    return streamed(json_listing("data", map(_video, jobs), other_fields))


@routes.get("/videos/<id>", responses={200: Video})
def get_video(path: ById) -> Response:
    """Read a video"""
    return reply(_video(job_of(path.id)))


@routes.get("/videos/<id>/content", responses={302: None})
def get_video_content(path: ById, query: WhichContent) -> Redirect:
    """Redirect to the file, or to its poster"""
    output = output_of(job_of(path.id), query.index)
    if query.variant == "video":
        return redirect(output.url)
    if output.poster_url is None:
        raise NotFound("This output has no thumbnail.", "variant")
    return redirect(output.poster_url)


@routes.delete("/videos/<id>", responses={200: Deleted})
def delete_video(path: ById) -> Response:
    """Delete a video, cancelling it first if need be"""
    ending.delete(path.id)
    return reply(Deleted(id=path.id, object="video.deleted", deleted=True))
