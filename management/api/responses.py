"""Build JSON responses. Lists are filtered, sorted, paged and cut to columns as in RabbitMQ.

A long list is built in slices of a millisecond, and the broker runs between the slices. So an item
may have been deleted by the time that it is described.
"""

import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import trio
from starlette.responses import Response, StreamingResponse

from amqp_server.broker.patterns.matching import Pattern
from amqp_server.management.api.call import Call
from amqp_server.management.api.errors import Refusal, bad_request
from amqp_server.management.definitions.fields import Json
from amqp_server.management.definitions.parse import is_match

Thing = TypeVar("Thing")

MAX_PAGE_SIZE = 500
_MAX_COLUMNS = 100
_SLICE_S = 0.001
_PARTS_PER_CHUNK = 256

encode = json.JSONEncoder(separators=(",", ":")).encode


def json_response(value: object, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def long_response(parts: list[str], media_type: str = "application/json") -> Response:
    """A response made of `parts`. If they are many, they are streamed instead of joined."""
    if len(parts) <= _PARTS_PER_CHUNK:
        return Response("".join(parts), media_type=media_type)

    async def chunks() -> AsyncIterator[str]:
        for at in range(0, len(parts), _PARTS_PER_CHUNK):
            yield "".join(parts[at : at + _PARTS_PER_CHUNK])

    return StreamingResponse(chunks(), media_type=media_type)


async def paced(things: Iterable[Thing], work: Callable[[Thing], Any]) -> list[Any]:
    """Apply `work` to each thing, and let the broker run after every millisecond of that."""
    results = []
    pause_at_s = time.perf_counter() + _SLICE_S
    for thing in things:
        results.append(work(thing))
        if time.perf_counter() > pause_at_s:
            await trio.lowlevel.checkpoint()
            pause_at_s = time.perf_counter() + _SLICE_S
    return results


def array_parts(encoded: list[str]) -> list[str]:
    """The pieces of a JSON array of values that are already encoded."""
    parts = [","] * (2 * len(encoded) - 1)
    parts[::2] = encoded
    return ["[", *parts, "]"]


def _cut(value: Any, paths: list[list[str]]) -> Any:
    if [] in paths or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_cut(item, paths) for item in value]
    keys = dict.fromkeys(path[0] for path in paths if path[0] in value)
    return {key: _cut(value[key], [path[1:] for path in paths if path[0] == key]) for key in keys}


def choose_columns(call: Call) -> Callable[[Any], Any]:
    """A function that keeps what `columns=a,b.c` asks for."""
    return keeping(call.query.words("columns"))


def keeping(columns: list[str]) -> Callable[[Any], Any]:
    """A function that keeps only these columns of a row, or all of them if none is named."""
    paths = [column.split(".") for column in columns]
    if len(paths) > _MAX_COLUMNS:
        raise bad_request(f"ask for at most {_MAX_COLUMNS} columns")
    return lambda value: _cut(value, paths) if paths else value


def _sort_key(row: Any, path: str) -> tuple[int, Any]:
    for key in path.split("."):
        row = row.get(key) if isinstance(row, dict) else None
    if isinstance(row, int | float):
        return 1, row
    return (0, 0) if row is None else (2, str(row))


async def _filter(call: Call, things: list[Thing], name_of: Callable[[Thing], str]) -> list[Thing]:
    wanted = call.query.text("name", "")
    if not wanted:
        return things
    if call.query.flag("use_regex"):
        regex = Pattern(wanted, ignore_case=True)
        found = await paced(things, lambda thing: is_match(regex, name_of(thing)))
    else:
        wanted = wanted.lower()
        found = await paced(things, lambda thing: wanted in name_of(thing).lower())
    return [thing for thing, is_found in zip(things, found, strict=True) if is_found]


def _page(call: Call, total: int, count: int) -> tuple[slice, Json | None]:
    """The slice of rows that the query asks for, and the paging fields to send with them."""
    if "page" not in call.query:
        return slice(None), None
    page, size = call.query.number("page"), call.query.number("page_size", 100)
    if page < 1 or not 1 <= size <= MAX_PAGE_SIZE:
        raise bad_request(f"page starts at 1, and page_size is from 1 to {MAX_PAGE_SIZE}")
    start = (page - 1) * size
    if start >= count and page > 1:
        reason = f"Page out of range, page: {page} page size: {size}, len: {count}"
        raise Refusal(400, "page_out_of_range", reason)
    return slice(start, start + size), {
        "total_count": total,
        "filtered_count": count,
        "item_count": min(size, count - start),
        "page": page,
        "page_size": size,
        "page_count": math.ceil(count / size),
    }


async def listing(
    call: Call,
    things: Iterable[Thing],
    describe: Callable[[Thing], Json],
    name_of: Callable[[Thing], str] = attrgetter("name"),
    elsewhere: Callable[[list[Thing], list[str]], Awaitable[dict[Thing, Json]]] | None = None,
) -> Response:
    """Respond with a list of `things`, in their order unless the query asks for another.

    In a cluster, `elsewhere` fetches the rows of things that only other nodes can describe. To keep
    that cheap, it is asked for the sort column of every thing, and for whole rows only on the page
    that is wanted.
    """

    async def describer(some: list[Thing], columns: list[str]) -> Callable[[Thing], Json]:
        far = {} if elsewhere is None else await elsewhere(some, columns)
        return (lambda thing: far[thing] if thing in far else describe(thing)) if far else describe

    everything = list(things)
    chosen = await _filter(call, everything, name_of)
    wanted, envelope = _page(call, len(everything), len(chosen))
    cut, order = choose_columns(call), call.query.text("sort", "")
    if order:
        row = describe if order == "name" else await describer(chosen, [order])
        key = name_of if order == "name" else lambda thing: _sort_key(row(thing), order)
        keys = await paced(chosen, key)
        chosen = [chosen[at] for at in sorted(range(len(keys)), key=keys.__getitem__)]
    if call.query.flag("sort_reverse"):
        chosen.reverse()
    row = await describer(chosen[wanted], call.query.words("columns"))
    parts = array_parts(await paced(chosen[wanted], lambda thing: encode(cut(row(thing)))))
    if envelope is not None:
        parts = [encode(envelope)[:-1], ',"items":', *parts, "}"]
    return long_response(parts)


async def list_rows(call: Call, rows: Sequence[Json], name_key: str = "name") -> Response:
    return await listing(call, rows, lambda row: row, itemgetter(name_key))


def in_order(things: dict[str, Thing]) -> list[Thing]:
    return [things[name] for name in sorted(things)]
