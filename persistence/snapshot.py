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
_DUE_TIMES_HOLD: Final[bytes] = msgpack.packb(["due times hold"])


class Snapshot(NamedTuple):
    salt: int
    journal_file: int  # the first that holds later records
    next_batch: int
    next_backlog: int
    definitions: dict[bytes, bytes]
    backlogs: list[bytes]  # each from `pack_backlog`


def vouch_for_due_times(snapshot: Snapshot) -> None:
    snapshot.definitions[_DUE_TIMES_HOLD] = msgpack.packb(snapshot.journal_file)


def pop_voucher(snapshot: Snapshot) -> bool:
    """Whether its due times hold. Only true definitions are left in it."""
    voucher = snapshot.definitions.pop(_DUE_TIMES_HOLD, None)
    return voucher is not None and msgpack.unpackb(voucher) == snapshot.journal_file


def _compress(snapshot: Snapshot) -> list[bytes]:
    """Piece by piece, because packing it whole would hold two more copies of every backlog."""
    packer, stream = msgpack.Packer(), zlib.compressobj(1)
    head = [packer.pack_array_header(len(snapshot)), *map(packer.pack, snapshot[:-1])]
    pieces = [*head, packer.pack_array_header(len(snapshot.backlogs))]
    for backlog in snapshot.backlogs:
        pieces += [bytes_header(backlog), backlog]
    compressed = [stream.compress(piece) for piece in pieces]
    return [part for part in compressed if part] + [stream.flush()]


def write_snapshot(disk: Disk, snapshot: Snapshot) -> None:
    payload = _compress(snapshot)
    copy = [hash_of(payload).to_bytes(8), *payload]
    replace_file(disk, NAME, *copy, *copy)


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


def pack_backlog(backlog: Backlog, packer: Any) -> bytes:
    """A durable backlog, whose durable messages must all be saved."""
    pages = [_pack_page(page, packer) for page in backlog.pages.values() if page.durable]
    totals = (backlog.durable_bytes, backlog.received, backlog.acknowledged)
    head = [packer.pack(field) for field in (backlog.id, backlog.next_page, *totals)]
    counts = packer.pack_array_header(len(head) + 1), packer.pack_array_header(len(pages))
    return b"".join([counts[0], *head, counts[1], *pages])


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
