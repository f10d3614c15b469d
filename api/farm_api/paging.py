"""Reads a long list from the database a page at a time, holding no connection in between."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from farm.server.db import Tx
from farm_api.context import farm

Item = TypeVar("Item")

PAGE_ROWS = 100


def in_pages(read_page: Callable[[Tx, Item | None, int], Sequence[Item]], page_rows: int = PAGE_ROWS) -> Iterator[Item]:
    """`read_page` takes the last item of the page before, and the most items to return."""
    last = None
    while True:
        with farm().db.read() as tx:
            page = read_page(tx, last, page_rows)
        yield from page
        if len(page) < page_rows:
            return
        last = page[-1]
