"""Choose the extents that a backlog will need next, once it has had to wait for the disk."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.persistence.page import Extent, Page
from amqp_server.persistence.page_reads import MAX_AHEAD, PageReads

_PAGES_SEARCHED: Final = 64  # other ranks' pages may lie between


def read_following(
    reads: PageReads, pages: dict[int, Page], page: Page, extent: Extent, count: int
) -> None:
    """Those that follow `extent` in its rank."""
    for number in range(page.number, page.number + _PAGES_SEARCHED):
        later = pages.get(number)
        if later is None or later.rank != page.rank:
            continue
        for each in later.extents:
            if (later is not page or each.first > extent.first) and later.has_on_disk(each):
                count -= 1
                if count < 0 or not reads.read_ahead(later, each):
                    return


def read_due(reads: PageReads, pages: list[Page], limit_ms: int) -> None:
    """Those of these pages that fall due first."""
    found = [(page, each) for page in pages for each in page.extents if each.due_ms <= limit_ms]
    found.sort(key=_due_ms)
    for page, extent in found[: 4 * MAX_AHEAD]:
        if page.has_ready_on_disk(extent) and not reads.read_ahead(page, extent):
            return


def _due_ms(found: tuple[Page, Extent]) -> int:
    return found[1].due_ms
