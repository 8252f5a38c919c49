"""Build JSON responses. Lists are filtered, sorted, paged and cut to columns as in RabbitMQ.

A long list is built in slices of a millisecond, and is sent as it is built. The broker runs between
the slices, so an item may have been deleted by the time that it is described.
"""

import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

from starlette.responses import Response, StreamingResponse

from amqp_server.broker.patterns.matching import Pattern
from amqp_server.management.api.call import Call
from amqp_server.management.api.errors import Refusal, bad_request
from amqp_server.management.api.pacing import for_each, pacer, sorted_by, those
from amqp_server.management.definitions.fields import Json
from amqp_server.management.definitions.parse import is_match

Thing = TypeVar("Thing")

MAX_PAGE_SIZE = 500
_MAX_COLUMNS = 100
_CHUNK_CHARACTERS = 64 * 1024

encode = json.JSONEncoder(separators=(",", ":")).encode


def json_response(value: object, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


async def _next_chunk(parts: Iterator[str]) -> str:
    """It is shorter than `_CHUNK_CHARACTERS` only at the end."""
    chunk, size = [], 0
    for part in parts:
        chunk.append(part)
        size += len(part)
        if pacer.is_due():
            await pacer.pause()
        if size >= _CHUNK_CHARACTERS:
            break
    return "".join(chunk)


def _streamed(parts: Iterator[str], media_type: str) -> Response:
    async def chunks() -> AsyncIterator[str]:
        while chunk := await _next_chunk(parts):
            yield chunk

    return StreamingResponse(chunks(), media_type=media_type)


def long_response(parts: list[str], media_type: str = "application/json") -> Response:
    """A response made of `parts`. If they are long, they are streamed instead of joined."""
    if sum(map(len, parts)) < _CHUNK_CHARACTERS:
        return Response("".join(parts), media_type=media_type)
    return _streamed(iter(parts), media_type)


async def lazy_response(parts: Iterator[str], media_type: str = "application/json") -> Response:
    """The same for parts that are made only as the client reads. Making them must not fail."""
    first = await _next_chunk(parts)
    if len(first) < _CHUNK_CHARACTERS:
        return Response(first, media_type=media_type)
    return _streamed(chain([first], parts), media_type)


async def paced(things: Iterable[Thing], work: Callable[[Thing], Any]) -> list[Any]:
    """Apply `work` to each thing, and let the broker run after every millisecond of that."""
    results: list[Any] = []
    await for_each(things, lambda thing: results.append(work(thing)))
    return results


def array_of(encoded: Iterable[str]) -> Iterator[str]:
    """The pieces of a JSON array of values that are already encoded. An empty one is no value."""
    yield "["
    comma = ""
    for value in encoded:
        yield value and comma + value
        comma = "," if value else comma
    yield "]"


def array_parts(encoded: list[str]) -> list[str]:
    return list(array_of(encoded))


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
        return await those(things, lambda thing: is_match(regex, name_of(thing)))
    wanted = wanted.lower()
    return await those(things, lambda thing: wanted in name_of(thing).lower())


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

    everything = await paced(things, lambda thing: thing)
    chosen = await _filter(call, everything, name_of)
    wanted, envelope = _page(call, len(everything), len(chosen))
    cut, order = choose_columns(call), call.query.text("sort", "")
    if order:
        row = describe if order == "name" else await describer(chosen, [order])
        key = name_of if order == "name" else lambda thing: _sort_key(row(thing), order)
        keys = await paced(chosen, key)
        places = await sorted_by(await paced(range(len(keys)), int), keys.__getitem__)
        chosen = await paced(places, chosen.__getitem__)
    if call.query.flag("sort_reverse"):
        chosen.reverse()
    chosen = chosen if envelope is None else chosen[wanted]
    row = await describer(chosen, call.query.words("columns"))
    parts = array_of(encode(cut(row(thing))) for thing in chosen)
    if envelope is not None:
        parts = chain([encode(envelope)[:-1], ',"items":'], parts, ["}"])
    return await lazy_response(parts)


async def list_rows(call: Call, rows: Sequence[Json], name_key: str = "name") -> Response:
    return await listing(call, rows, lambda row: row, itemgetter(name_key))


def in_order(things: dict[str, Thing]) -> list[Thing]:
    return [things[name] for name in sorted(things)]
