from amqp_server.runtime.pacing import PERIOD_S, Pace


def share_paced(gap_s, size_bytes=300, window=None):
    """The share of 10,000 writes that wait for the clock.

    With a window, the client stops after that many until the broker has read them.
    """
    pace, now_s, written, paced = Pace(), 1.0, 0, 0
    while written < 10_000:
        count = 1
        if pace.is_paced:
            count = int(1.2 * PERIOD_S / gap_s)
            count = min(count, window or count)
            paced += count
        now_s += 1.2 * PERIOD_S if pace.is_paced else gap_s
        written += count
        pace.note_read(now_s, count * size_bytes)
    return paced / written


def test_a_quick_stream_of_small_writes_is_read_by_the_clock():
    assert share_paced(30e-6) > 0.99


def test_ten_thousand_writes_a_second_are_each_read_at_once():
    assert share_paced(100e-6) == 0


def test_large_writes_are_each_read_at_once():
    assert share_paced(30e-6, size_bytes=10_000) == 0


def test_a_client_that_waits_for_answers_is_seldom_kept_waiting():
    assert 0 < share_paced(30e-6, window=1) < 0.002
    assert 0 < share_paced(30e-6, window=4) < 0.008


def test_a_stream_that_ends_stops_being_read_by_the_clock():
    pace, now_s = Pace(), 1.0
    while not pace.is_paced:
        now_s += 30e-6
        pace.note_read(now_s, 300)
    pace.note_read(now_s + 2 * PERIOD_S, 0)
    assert not pace.is_paced
