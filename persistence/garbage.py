"""Measure what is still alive in the page files, and choose those worth copying out of."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.persistence.page import Page

_MAX_COPY_BYTES: Final = 256 * 1024 * 1024  # in one checkpoint


def files_of(page: Page) -> set[int]:
    """Forget the extents with no message left, and give the files of the others."""
    if page.live < page.count:
        page.extents = [extent for extent in page.extents if page.live_in(extent)]
    return {extent.file for extent in page.extents}


def survey(page: Page, live_bytes: dict[int, int]) -> None:
    """Add to each file the share of the page's extents that is alive."""
    for extent in page.extents:
        if live := page.live_in(extent):
            share = extent.size_bytes * live // (extent.end - extent.first)
            live_bytes[extent.file] = live_bytes.get(extent.file, 0) + share


def sparse_files(
    sizes: dict[int, int], live_bytes: dict[int, int], slack_bytes: int, room_bytes: int
) -> set[int]:
    """The emptiest files, enough to bring the waste under half of what is alive, or the slack.

    A queue that drains in order frees whole files, and so causes no copying.
    """
    allowed_bytes = max(sum(live_bytes.values()) // 2, slack_bytes)
    waste_bytes = sum([sizes[number] - live for number, live in live_bytes.items()])
    chosen: set[int] = set()
    copy_bytes = 0
    by_fullness = sorted([(live / max(sizes[n], 1), n) for n, live in live_bytes.items()])
    for fullness, number in by_fullness:
        if waste_bytes <= allowed_bytes or fullness > 0.5 or copy_bytes > _MAX_COPY_BYTES:
            break
        if copy_bytes + live_bytes[number] > room_bytes:
            break
        chosen.add(number)
        waste_bytes -= sizes[number] - live_bytes[number]
        copy_bytes += live_bytes[number]
    return chosen
