"""The admins' pages of accounts: their spending, their limits and their unfinished jobs."""

from flask import Response, request

from farm.server.accounts import keys
from farm.server.jobs import account_list
from farm.spec.values import Label, Value
from farm_api import auth
from farm_api.context import caller, farm
from farm_api.dashboard import job_lists
from farm_api.dashboard.controls import Control
from farm_api.dashboard.layout import listed, page, private

routes = private("accounts")
routes.before_request(auth.require_admin)

ACCOUNTS = 100
LIMITS = [
    Control("budget_gpu_seconds", "GPU-seconds a month", hint="No budget"),
    Control("max_priority", "Highest priority"),
    Control("max_queued", "Jobs queued"),
    Control("max_running", "Jobs at once (0: any)"),
    Control("requests_per_second", "Requests a second"),
]


class AccountsQuery(Value):
    after: Label | None = None


class AccountQuery(Value):
    name: Label
    """In the query, since a name such as `..` can't be in a path."""


@routes.get("/accounts")
def accounts_page() -> Response:
    query = AccountsQuery(**request.args)
    with farm().db.read() as tx:
        last = account_list.get(tx, query.after) if query.after else None
        found = account_list.page(tx, last, ACCOUNTS + 1)
    return page("accounts.html", accounts=found[:ACCOUNTS], more=len(found) > ACCOUNTS, paged=query.after)


@routes.get("/account")
def account_page() -> Response:
    name = AccountQuery(**request.args).name
    with farm().db.read() as tx:
        account = account_list.get(tx, name)
        account_id = None if account.erasing else keys.acting_for(tx, caller(), name).account_id
        unfinished = job_lists.unfinished(tx, account_id, job_lists.QUEUE_JOBS) if account_id else []
    is_own = account_id == caller().account_id
    return page("account.html", account=account, limits=LIMITS, jobs=listed(unfinished), is_own=is_own)
