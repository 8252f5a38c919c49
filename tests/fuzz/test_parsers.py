"""The fuzzers' checks, on a fixed series of mutations of their seeds."""

import copy
import json
from unittest import mock

import pytest
from fuzz import definitions, frames, journal, tables
from fuzz.bench import EMPTY, Bench
from hypothesis import given, settings
from hypothesis import strategies as st
from storage.simulation.disk import SimulatedDisk

from amqp_server.frontends.base import CLOSING, OPEN
from amqp_server.management.definitions.fields import parse_object
from amqp_server.management.definitions.import_plan import plan_at_once
from amqp_server.persistence.journal_scan import JournalScan
from amqp_server.runtime.future import Future
from amqp_server.wire.errors import not_allowed
from amqp_server.wire.tables import Table

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
ODD = st.sampled_from(["", "/", "v", "amq.x", "a\nb", "x" * 256, "(", "quorum", -1, 1 << 64])
JSON = st.recursive(
    SCALARS | ODD,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


@st.composite
def mutations(draw, seeds):
    """Mostly of the same length, since that gets furthest."""
    data = bytearray(draw(st.sampled_from(seeds)))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        patch = draw(st.binary(max_size=4))
        data[at : at + draw(st.sampled_from([len(patch)] * 4 + [0, 9, len(data)]))] = patch
    return bytes(data)


@pytest.mark.parametrize("target", [frames, tables, journal, definitions], ids=lambda t: t.__name__)
@SEEDED
@given(st.data())
def test_a_mutated_input_is_handled_or_refused(target, data):
    target.check(data.draw(mutations(target.SEEDS)))


@SEEDED
@given(st.data())
def test_frames_in_any_order_are_handled_or_refused(data):
    pieces = data.draw(st.sampled_from(frames.SEEDS[:-1])).split(frames.SEPARATOR)
    for _ in range(3):
        pieces.insert(data.draw(st.integers(0, len(pieces))), data.draw(st.sampled_from(pieces)))
    frames.check(frames.SEPARATOR.join(pieces))


@SEEDED
@given(st.data())
def test_definitions_with_any_value_anywhere_are_applied_or_refused(data):
    document = copy.deepcopy(definitions.DOCUMENT)
    holder = data.draw(st.sampled_from([items[0] for items in document.values()]))
    key = data.draw(st.sampled_from(list(holder)))
    if isinstance(holder[key], dict) and data.draw(st.booleans()):
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder)))
    holder[key] = data.draw(JSON)
    definitions.check(json.dumps(document).encode())


@SEEDED
@given(mutations(journal.SEEDS), st.integers(1, 600))
def test_a_journal_reads_the_same_through_a_window_of_any_size(data, window_bytes):
    def scanned():
        scan = JournalScan(SimulatedDisk({"journal-00000001": data}), EMPTY)
        return list(scan.batches()), scan.torn, scan.damaged

    whole = scanned()
    with mock.patch("amqp_server.persistence.journal_scan.WINDOW_BYTES", window_bytes):
        assert scanned() == whole


def test_the_seeds_are_valid_so_that_mutations_start_from_deep_inside(caplog):
    caplog.set_level("INFO")
    for seed in frames.SEEDS[:-1]:
        frames.converse(Bench(), [frames.LOGIN, *frames.framed(seed)])
    assert [line for line in caplog.messages if "the input has ended" not in line] == []
    assert plan_at_once(Bench().broker, parse_object(definitions.SEEDS[0])).problems == []
    assert len(Table(tables.SEEDS[1]).values) == 10


def test_a_connection_error_that_comes_while_a_channel_waits_ends_only_that_connection():
    bench, answer = Bench(), Future()
    waiting, other = frames.connect(bench), frames.connect(bench)
    for connection in waiting, other:
        connection.receive(frames.LOGIN)
        bench.settle()
    waiting.channels[1].reply_after(answer, None)
    answer.fail(not_allowed("too late"))
    bench.settle()
    assert (waiting.state, other.state) == (CLOSING, OPEN)
    assert b"NOT_ALLOWED - too late" in b"".join(waiting.output.peek())
