"""`Seen` against a set. It may leave a number out, but never adds one."""

from hypothesis import given, settings
from hypothesis import strategies as st

from amqp_server.cluster.replication.seen import MAX_SPANS, Seen
from amqp_server.persistence.page import SLOT_BITS, SLOTS

seeded = settings(derandomize=True, deadline=None)
near_a_page_edge = st.builds(
    lambda page, offset: (page << SLOT_BITS) + offset, st.integers(1, 3), st.integers(-8, 8)
)
steps = st.tuples(
    st.sampled_from(["note", "add", "reopen", "read"]), near_a_page_edge, near_a_page_edge
)


def numbers_in(seen):
    return [seq for first, end in seen.spans() for seq in range(first, end)]


@seeded
@given(st.lists(steps, max_size=30))
def test_it_holds_exactly_the_numbers_that_it_was_given(steps):
    seen, expected = Seen(), set()
    for step, first, end in steps:
        if step == "note":
            seen.note(first)
            expected.add(first)
        elif step == "add":
            seen.add(first, end)
            expected.update(range(first, end))
        elif step == "reopen":
            seen = Seen(seen.spans())
        else:
            page = first >> SLOT_BITS
            seqs = range(page << SLOT_BITS, (page << SLOT_BITS) + SLOTS)
            assert seen.slots_of(page) == bytes(seq in expected for seq in seqs)
    assert numbers_in(seen) == sorted(expected)


@settings(seeded, max_examples=10)
@given(st.randoms(use_true_random=True))
def test_with_too_many_gaps_it_forgets_old_numbers_and_fills_no_gap(random):
    seqs = [seq for seq in range(12 * MAX_SPANS) if random.random() < 0.5]
    seen = Seen()
    for seq in seqs:
        seen.note(seq)
    assert len(seen.spans()) == MAX_SPANS
    assert set(seqs[-MAX_SPANS // 2 :]) <= set(numbers_in(seen)) < set(seqs)
