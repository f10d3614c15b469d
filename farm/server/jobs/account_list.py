"""Accounts as an admin sees them: their limits, their spending and their unfinished jobs."""

from farm.server.accounts.accounts import no_such_account
from farm.server.db import ByIndex, Tx
from farm.server.fleet.usage import USED_THIS_MONTH
from farm.server.jobs.budgets import COMMITTED
from farm.spec.admin import Account, AccountLimits

ACCOUNTS = f"""
SELECT name, erasing, {", ".join(AccountLimits.model_fields)},
       {USED_THIS_MONTH} AS used_gpu_seconds, {COMMITTED} AS committed_gpu_seconds,
       (SELECT coalesce(sum(queued + blocked), 0)::bigint FROM tallies WHERE account_id = a.id) AS queued,
       (SELECT count(*) FROM jobs WHERE account_id = a.id AND status = 'running') AS running
FROM accounts a"""
PAGE = ByIndex(f"{ACCOUNTS} WHERE name > %(after)s ORDER BY name LIMIT %(limit)s")
NAMED = ByIndex(f"{ACCOUNTS} WHERE name = %(name)s")


def page(tx: Tx, after: Account | None, limit: int) -> list[Account]:
    """By name."""
    return tx.all(Account, PAGE, after=after.name if after else "", limit=limit)


def get(tx: Tx, name: str) -> Account:
    account = tx.first(Account, NAMED, name=name)
    if account is None:
        raise no_such_account()
    return account
