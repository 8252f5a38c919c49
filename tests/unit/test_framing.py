"""However the reads cut a client's bytes, the same messages come out."""

from itertools import pairwise
from random import Random

import pytest
from fuzz.bench import Bench
from fuzz.frames import LOGIN, converse
from hypothesis import given, settings
from hypothesis import strategies as st
from pika import spec

from support.raw import BODY, frame, header_frame, method_frame, publish_frame

FRAME_MAX = 131_072
START = LOGIN.replace(
    method_frame(spec.Connection.TuneOk(0, 4096, 0), 0),
    method_frame(spec.Connection.TuneOk(0, FRAME_MAX, 0), 0),
) + method_frame(spec.Queue.Declare(queue="q", durable=True))
BODIES = [Random(size).randbytes(size) for size in (40_000, 3, 300_000, FRAME_MAX - 8)]


def publish(body, end=b"\xce"):
    pieces = [body[at : at + FRAME_MAX - 8] for at in range(0, len(body), FRAME_MAX - 8)]
    frames = b"".join(frame(BODY, 1, piece, end) for piece in pieces)
    return publish_frame("q") + header_frame(len(body)) + frames


def stored(data, cuts):
    bench = Bench()
    chunks = [data[at:end] for at, end in pairwise([0, *sorted(cuts), len(data)])]
    connection = converse(bench, [START, *chunks])
    assert connection.flow.unfinished_bytes == 0
    return [
        each.hand_over().body
        for each in iter(bench.broker.vhosts["/"].queues["q"].local.next_delivery, None)
    ]


STREAM = b"".join(map(publish, BODIES))
ENDS = [
    at for at in range(len(STREAM) - 1) if STREAM[at : at + 4] in (b"\xce\1\0\1", b"\xce\3\0\1")
]
NEAR_ENDS = st.builds(int.__add__, st.sampled_from(ENDS), st.integers(-2, 9))


@settings(deadline=None)
@given(st.lists(NEAR_ENDS | st.integers(0, len(STREAM)), max_size=12))
def test_large_bodies_are_whole_wherever_the_reads_end(cuts):
    assert stored(STREAM, cuts) == BODIES


@pytest.mark.parametrize("cuts", [[], [20_000], [-1], [-2], [20_000, -1], [20_000, 39_000]])
def test_a_body_frame_with_a_wrong_end_is_not_published_wherever_the_reads_end(cuts):
    data = publish(BODIES[1]) + publish(BODIES[0], end=b"\0")
    assert stored(data, [cut % len(data) for cut in cuts]) == [BODIES[1]]


@pytest.mark.parametrize("size", [19_999, 20_000, 20_001])
def test_a_frame_longer_than_its_body_is_not_published_wherever_the_read_ends(size):
    start = publish_frame("q") + header_frame(20_000)
    assert stored(start + frame(BODY, 1, bytes(30_000)), [len(start) + 7 + size]) == []
