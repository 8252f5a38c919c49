from contextlib import closing

import msgpack
from hypothesis import given
from hypothesis import strategies as st
from storage.stores import Writer, put, take_all

from amqp_server.persistence.disk import Directory
from amqp_server.persistence.packing import LARGE_BYTES, PartPacker
from amqp_server.persistence.recovery import open_store

LARGE = b"." * (LARGE_BYTES + 1)
ITEMS = st.none() | st.integers(0, 1 << 40) | st.binary(max_size=5) | st.just(LARGE)


@given(st.lists(ITEMS | st.lists(ITEMS, max_size=20), max_size=40))
def test_the_parts_join_up_to_the_packed_list(items):
    assert msgpack.unpackb(b"".join(PartPacker().pack(items))) == items


def test_a_large_body_is_not_copied():
    parts = PartPacker().pack([1, LARGE, [[2, LARGE], *range(100)], 3])
    assert sum(part is LARGE for part in parts) == 2


def test_a_write_may_have_more_parts_than_one_system_call_takes(tmp_path):
    parts = [b"%d," % number for number in range(3000)]
    with closing(Directory(tmp_path)) as disk, closing(disk.create("file")) as file:
        file.write(0, *parts)
    assert (tmp_path / "file").read_bytes() == b"".join(parts)


def test_a_batch_that_is_written_in_steps_is_recovered(tmp_path):
    bodies = [b"%d" % number + LARGE for number in range(400)]
    with closing(Directory(tmp_path)) as disk:
        store = open_store(disk)
        backlog = store.open_backlog(True)
        for body in bodies:
            put(backlog, body)
        Writer(store).sync()
        (recovered,) = open_store(disk).backlogs.values()
        assert take_all(recovered) == bodies
