"""/v1/batches: their list, and each one's outputs."""

from flask import Response

from farm.server.jobs import batch_list
from farm.spec.batch_list import BatchPage
from farm_api.auth import keyed
from farm_api.batch_reads import with_progress, zip_of
from farm_api.context import caller, farm
from farm_api.params import ById, Paging
from farm_api.replies import json_listing, streamed

routes = keyed("batches", name="batch_contents")


@routes.get("/batches", responses={200: BatchPage})
def list_batches(query: Paging) -> Response:
    """List batches, newest first, with their progress"""
    account_id = caller().account_id
    with farm().db.read() as tx:
        rows = batch_list.page(tx, account_id, query.limit + 1, batch_list.seq_of(tx, account_id, query.after))
    shown = rows[: query.limit]
    paging = {"has_more": len(rows) > query.limit, "last_id": shown[-1].id if shown else None}
    return streamed(json_listing("data", with_progress(shown), lambda: paging))


@routes.get("/batches/<id>/content", responses={200: {"description": "A zip", "content": {"application/zip": {}}}})
def get_batch_content(path: ById) -> Response:
    """Download the outputs of a batch's succeeded jobs, as a zip"""
    return zip_of(path.id)
