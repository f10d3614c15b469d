"""/v1/weights: the pieces that LoRAs and uploaded models are made of."""

from functools import partial

from flask import Response, request
from pydantic import BaseModel

from farm.server.storage import bundles
from farm.spec import limits
from farm.spec.weights import MissingPieces, PieceList, Sha256
from farm_api.auth import keyed
from farm_api.context import farm, reply

admin_routes = keyed("weights", admin=True)
RAW_BODY = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class ByHash(BaseModel):
    sha256: Sha256


@admin_routes.post("/weights/missing", responses={200: MissingPieces})
def missing_pieces(body: PieceList) -> Response:
    """Ask which pieces still have to be uploaded (admin)"""
    return reply(MissingPieces(missing=bundles.missing(farm().db, farm().bucket, body.pieces)))


@admin_routes.put("/weights/<sha256>", responses={204: None}, request_body=RAW_BODY)
def upload_piece(path: ByHash) -> Response:
    """Upload a piece of a file of weights. It is deleted after a day unless a LoRA or a model names it (admin)"""
    request.max_content_length = limits.FILE_BYTES
    chunks = iter(partial(request.stream.read, 2**20), b"")
    bundles.store_piece(farm().db, farm().bucket, path.sha256, chunks)
    return Response(status=204)
