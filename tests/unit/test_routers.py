from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from amqp_server.exchanges.base import Content, Rule
from amqp_server.exchanges.consistent_hash import ConsistentHashRouter
from amqp_server.exchanges.topic import TopicRouter


def dotted(*words):
    return st.lists(st.sampled_from(words), max_size=5).map(".".join)


def matches(pattern, key):
    """The definition, without a thought for speed."""
    if not pattern:
        return not key
    if pattern[0] == "#":
        return any(matches(pattern[1:], key[skip:]) for skip in range(len(key) + 1))
    return bool(key) and pattern[0] in ("*", key[0]) and matches(pattern[1:], key[1:])


def words_of(text):
    return text.split(".") if text else []


def bound(router, keys):
    rules = [Rule(key.encode(), {}, number, f"queue {number}") for number, key in enumerate(keys)]
    for rule in rules:
        router.bind(rule)
    return rules


def routed(router, key):
    found = []
    router.route(key.encode(), Content(), found)
    return sorted(found)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(dotted("a", "b", "", "*", "#"), max_size=8), dotted("a", "b", "", "*"), st.data())
def test_the_topic_index_finds_what_a_scan_would(patterns, key, data):
    router = TopicRouter()
    rules = bound(router, patterns)
    removed = data.draw(st.integers(0, len(rules)))
    for rule in rules[:removed]:
        router.unbind(rule)
    kept = range(removed, len(rules))
    assert routed(router, key) == [n for n in kept if matches(words_of(patterns[n]), words_of(key))]


def test_patterns_that_would_backtrack_for_ever_are_answered():
    router = TopicRouter()
    bound(router, ["#.a." * 63 + "b", ".".join("#" * 128), "#.*." * 63 + "a"])
    assert routed(router, ".".join("a" * 128)) == [1, 2]
    assert routed(router, "." * 255) == [1]


def test_a_consistent_hash_spreads_keys_by_weight():
    router = ConsistentHashRouter({})
    bound(router, ["1", "2", "3", "4"])
    counts = Counter(routed(router, f"order-{number}")[0] for number in range(20_000))
    assert [round(counts[destination] / 2000, 0) for destination in range(4)] == [1, 2, 3, 4]
