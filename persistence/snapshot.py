"""The snapshot: all that a restart needs apart from the page files and the later journal.

The file is two equal copies of `hash (8) | zlib(msgpack(Snapshot))`. Everything else hangs on
it and it is small, so one damaged copy costs nothing.

    backlog   id, next page, durable bytes, received, acknowledged, pages
    page      number, rank, states, returns as [slot, count] pairs, scattered, extents
    extents   eight big-endian 64-bit integers each, in the order of `_pack_extents`

The first release could store too late a due time for an extent of a scattered page. A snapshot
whose due times hold says so in an extra definition, which that release ignores. Its value is the
snapshot's `journal_file`, so it vouches for no later snapshot that merely carries it along.
"""

# Compiled with mypyc.

from __future__ import annotations

import logging
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, Final, NamedTuple

import msgpack
from librt.strings import BytesWriter, read_i64_be, write_i64_be
from xxhash import xxh3_64_digest

from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.disk import Disk, read_file, replace_file
from amqp_server.persistence.errors import DamagedData
from amqp_server.persistence.packing import bytes_header, hash_of
from amqp_server.persistence.page import (
    DURABLE,
    GONE,
    MAY_REPEAT,
    OUT,
    READY,
    REDELIVERED,
    Extent,
    Page,
)

log: Final = logging.getLogger(__name__)

NAME: Final = "snapshot"
_EXTENT_BYTES: Final = 64
_PIECES_AT_ONCE: Final = 500
_DUE_TIMES_HOLD: Final[bytes] = msgpack.packb(["due times hold"])


class Snapshot(NamedTuple):
    salt: int
    journal_file: int  # the first that holds later records
    next_batch: int
    next_backlog: int
    definitions: dict[bytes, bytes]
    backlogs: list[bytes]  # each packed


def pop_voucher(snapshot: Snapshot) -> bool:
    """Whether its due times hold. Only true definitions are left in it."""
    voucher = snapshot.definitions.pop(_DUE_TIMES_HOLD, None)
    return voucher is not None and msgpack.unpackb(voucher) == snapshot.journal_file


def _head_pieces(snapshot: Snapshot, backlogs: int) -> Iterator[bytes]:
    """All up to the first backlog."""
    packer, definitions = msgpack.Packer(), snapshot.definitions
    yield packer.pack_array_header(len(snapshot))
    for field in snapshot[:-2]:
        yield packer.pack(field)
    yield packer.pack_map_header(len(definitions))
    for key, value in definitions.items():
        yield packer.pack(key) + packer.pack(value)
    yield packer.pack_array_header(backlogs)


def _write_pieces(disk: Disk, pieces: Iterator[bytes]) -> int:
    """Return their size. Compressing a few at a time lets the turn's thread run in between."""
    stream, size_bytes = zlib.compressobj(1), 0
    payload: list[bytes] = []
    while some := b"".join(islice(pieces, _PIECES_AT_ONCE)):
        size_bytes += len(some)
        payload.append(stream.compress(some))
    payload = [part for part in payload if part] + [stream.flush()]
    copy = [hash_of(payload).to_bytes(8), *payload]
    replace_file(disk, NAME, *copy, *copy)
    return size_bytes


def write_snapshot(disk: Disk, snapshot: Snapshot) -> None:
    backlogs = [piece for each in snapshot.backlogs for piece in (bytes_header(len(each)), each)]
    _write_pieces(disk, chain(_head_pieces(snapshot, len(snapshot.backlogs)), backlogs))


def good_copies(data: bytes) -> dict[int, bytes]:
    """The payloads that match their hash, by the offset of their copy."""
    half = len(data) // 2
    copies = {0: data[:half], half: data[half:]}
    return {at: copy[8:] for at, copy in copies.items() if xxh3_64_digest(copy[8:]) == copy[:8]}


def read_snapshot(disk: Disk) -> Snapshot:
    try:
        copies = list(good_copies(read_file(disk, NAME)).values())
    except FileNotFoundError:
        raise DamagedData(NAME, 0, "the file is missing") from None
    if not copies:
        raise DamagedData(NAME, 0, "both copies have a wrong checksum")
    if len(copies) == 1:
        log.warning("one of the two copies in %s is damaged; using the other", NAME)
    return Snapshot(*msgpack.unpackb(zlib.decompress(copies[0])))


def _pack_extents(extents: list[Extent]) -> bytes:
    packed = BytesWriter()
    for extent in extents:
        write_i64_be(packed, extent.first)
        write_i64_be(packed, extent.end)
        write_i64_be(packed, extent.time_ms)
        write_i64_be(packed, extent.due_ms)
        write_i64_be(packed, extent.file)
        write_i64_be(packed, extent.offset)
        write_i64_be(packed, extent.size_bytes)
        write_i64_be(packed, extent.checksum)
    return packed.getvalue()


def _unpack_extent(packed: bytes, at: int) -> Extent:
    fields = [int(read_i64_be(packed, offset)) for offset in range(at, at + _EXTENT_BYTES, 8)]
    extent = Extent(fields[0], fields[1], fields[2], fields[3])
    extent.file, extent.offset, extent.size_bytes, extent.checksum = fields[4:]
    return extent


def _unpack_extents(packed: bytes) -> list[Extent]:
    return [_unpack_extent(packed, at) for at in range(0, len(packed), _EXTENT_BYTES)]


def page_file_ends(snapshot: Snapshot) -> dict[int, int]:
    """The page files that a snapshot names, and how many bytes of each it needs."""
    ends: dict[int, int] = {}
    for backlog in snapshot.backlogs:
        for page in msgpack.unpackb(backlog)[-1]:
            for extent in _unpack_extents(page[-1]):
                ends[extent.file] = max(ends.get(extent.file, 0), extent.offset + extent.size_bytes)
    return ends


def _pack_page(page: Page, packer: Any) -> Any:
    returns = list(page.returns.items()) if page.returns else None
    extents = _pack_extents(page.extents)
    return packer.pack((page.number, page.rank, page.states, returns, page.scattered, extents))


class PackedBacklogs:
    """The durable backlogs of a snapshot that is being made, each part as it was last noted."""

    def __init__(self) -> None:
        self._packer = msgpack.Packer()
        self._heads: dict[int, bytes] = {}
        self._pages: dict[int, dict[int, bytes]] = {}

    def note_backlog(self, backlog: Backlog) -> None:
        if backlog.durable:
            totals = backlog.durable_bytes, backlog.received, backlog.acknowledged
            without_pages: bytes = self._packer.pack((backlog.id, backlog.next_page, *totals, None))
            self._heads[backlog.id] = without_pages[:-1]

    def note_page(self, backlog: Backlog, page: Page) -> None:
        """Its durable messages must all be saved."""
        self.note_backlog(backlog)
        if page.durable:
            self._pages.setdefault(backlog.id, {})[page.number] = _pack_page(page, self._packer)
        elif backlog.id in self._pages:
            self._pages[backlog.id].pop(page.number, None)

    def write(self, disk: Disk, snapshot: Snapshot, ids: list[int]) -> int:
        """Write `snapshot` with those of these backlogs that are durable, and return its size."""
        snapshot.definitions[_DUE_TIMES_HOLD] = msgpack.packb(snapshot.journal_file)
        ids = [id for id in ids if id in self._heads]
        return _write_pieces(disk, chain(_head_pieces(snapshot, len(ids)), self._pieces(ids)))

    def _pieces(self, ids: list[int]) -> Iterator[bytes]:
        for id in ids:
            pages = self._pages.pop(id, {})
            head: bytes = self._heads.pop(id) + self._packer.pack_array_header(len(pages))
            yield bytes_header(len(head) + sum([len(each) for each in pages.values()])) + head
            for number in sorted(pages):
                yield pages.pop(number)


def _after_restart(state: int) -> int:
    if not state & DURABLE:
        return GONE
    flags = state & (REDELIVERED | MAY_REPEAT)
    return READY | DURABLE | flags | (REDELIVERED if state & OUT else 0)


_AFTER_RESTART: Final = bytes([_after_restart(state) for state in range(256)])


def restore_backlog(backlog: Backlog, fields: list[Any], due_times_hold: bool) -> None:
    """Fill a new backlog from what follows the id in its packed form."""
    backlog.next_page, backlog.durable_bytes, backlog.received, backlog.acknowledged = fields[:4]
    backlog.ready_bytes = backlog.durable_bytes
    for number, rank, states, returns, scattered, extents in fields[4]:
        page = backlog.add_page(number, rank)
        _restore_page(page, states, extents)
        page.returns = dict(returns) if returns else None
        page.scattered = scattered
        if scattered and not due_times_hold:
            for extent in page.extents:
                extent.due_ms = 0  # so it is read once, which finds the true time
        backlog.note_ready(page, page.live, 0)
        backlog.note_due(page, min([extent.due_ms for extent in page.extents]))


def _restore_page(page: Page, states: bytes, extents: bytes) -> None:
    page.states = bytearray(states.translate(_AFTER_RESTART))
    page.count = page.saved = page.base = len(states)
    page.live = page.durable = page.count - page.states.count(GONE)
    page.extents = _unpack_extents(extents)
    page.slot_disk_bytes = sum([extent.size_bytes for extent in page.extents]) // page.count
