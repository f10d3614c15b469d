"""/v1/files"""

from flask import Response, request
from flask_openapi import FileStorage
from pydantic import BaseModel

from farm.server.db import Tx
from farm.server.storage import files
from farm.spec import limits
from farm.spec.admin import File
from farm.spec.values import Value, refused
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply
from farm_api.paging import in_pages
from farm_api.params import ById, Once
from farm_api.replies import json_listing, streamed

routes = keyed("files")


class Upload(BaseModel):
    file: FileStorage


class Files(Value):
    data: list[File]


@routes.before_request
def _allow_large_bodies() -> None:
    request.max_content_length = limits.FILE_BYTES


@routes.post("/files", responses={201: File})
def upload_file(form: Upload, header: Once) -> Response:
    """Upload a picture, a mask, a video, a sound or tensors, to name in a job's inputs"""
    if "file" not in request.files:
        raise refused("file", "Send it as a file, with a filename: curl -F file=@picture.png")
    context = farm()
    stored = files.store(
        context.db,
        context.bucket,
        caller().account_id,
        form.file.stream,
        context.intake.retention,
        header.idempotency_key,
    )
    return reply(stored, 201)


@routes.get("/files", responses={200: Files})
def list_files() -> Response:
    """List uploads, newest first"""
    account_id = caller().account_id

    def read_page(tx: Tx, last: files.Listed | None, limit: int) -> list[files.Listed]:
        return files.page(tx, account_id, last, limit)

    return streamed(json_listing("data", (File(**vars(listed)) for listed in in_pages(read_page))))


@routes.delete("/files/<id>", responses={204: None})
def delete_file(path: ById) -> Response:
    """Delete an upload. Jobs that were submitted with it keep their copy"""
    with farm().db.begin() as tx:
        files.delete(tx, caller().account_id, path.id)
    return Response(status=204)
