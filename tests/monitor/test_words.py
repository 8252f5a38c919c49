"""Figures must fit their columns, or their last digits would be cut off."""

from amqp_server.management.monitor import words


def test_a_figure_of_any_size_takes_six_characters_at_most():
    figures = [0, 0.4, 12, 99_999, 99_999.7, 654_321, 1_234_567, 999_000_000]
    spelled = ["0", "0.4", "12", "99,999", "100k", "654k", "1.2M", "999.0M"]
    assert list(map(words.rate, figures)) == spelled


def test_a_duration_shows_its_two_largest_units():
    seconds = [0.2, 59, 187, 86_399, 90_000]
    assert list(map(words.duration, seconds)) == ["<1s", "59s", "3m07s", "23h59m", "1d01h"]
