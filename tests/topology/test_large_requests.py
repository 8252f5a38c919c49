"""Imports and lists that take many turns, through a real broker's API."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from amqp_server.broker.catalog import run_through
from amqp_server.broker.patterns.matching import StoredPattern
from amqp_server.management.definitions.document import item_of, parsing
from amqp_server.wire.errors import ChannelError
from support.amqp import queue_exists
from support.api import Api
from support.operating import connect
from support.waiting import wait_until

NAMES = [f"q{number}" for number in range(5000)]
DOCUMENT = {
    "policies": [{"vhost": "/", "name": "p", "pattern": "7$", "definition": {"max-length": 1}}],
    "queues": [{"vhost": "/", "name": name, "arguments": {"é": 1.5e300}} for name in NAMES],
    "bindings": [{"vhost": "/", "source": "amq.topic", "destination": name} for name in NAMES],
}


def test_long_answers_are_whole_and_in_order(start_broker):
    with closing(Api(start_broker().http_url)) as api:
        api.post("definitions", **DOCUMENT)
        rows = api.get("queues")
        assert [row["name"] for row in rows] == sorted(NAMES)
        assert [row["name"] for row in rows if row["policy"]] == sorted(NAMES[7::10])
        by_policy = api.client.get("queues", params={"sort": "policy", "columns": "name"}).json()
        assert [row["name"] for row in by_policy] == sorted(
            sorted(NAMES), key=lambda n: n[-1] == "7"
        )
        assert len(api.get("bindings")) == 2 * len(NAMES)
        assert [each["destination"] for each in api.get("definitions")["bindings"]] == NAMES
        metrics = api.client.get(api.client.base_url.join("/metrics")).text
        assert metrics.count("\nrabbitmq_queue_consumers{") == len(NAMES)


@pytest.mark.parametrize("kill", [False, True])
def test_a_stop_during_an_import_keeps_all_or_none(start_broker, kill):
    broker = start_broker()
    with closing(Api(broker.http_url)) as api, closing(Api(broker.http_url)) as importer:
        with ThreadPoolExecutor() as pool:
            pool.submit(importer.post, "definitions", **DOCUMENT)
            wait_until(lambda: api.request("GET", "queues", "/", NAMES[0]).is_success)
            broker.restart(kill)
        found = api.get("definitions")
    counts = [len(found[section]) for section in DOCUMENT]
    assert counts == [1, len(NAMES), len(NAMES)] or (kill and counts == [0, 0, 0])
    assert queue_exists(connect(broker).connection, NAMES[-1]) == bool(counts[0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_large_document_parses_as_it_would_in_one_piece(encoding, indent):
    whole = {"numbers": [1.25e-7] * 30_000, "long": "é" * 200_000, "none": [], **DOCUMENT}
    data = json.dumps(whole, ensure_ascii=False, indent=indent).encode(encoding)
    parsed = run_through(parsing(data)).values
    for name in DOCUMENT:
        parsed[name] = list(map(item_of, parsed[name]))
    assert parsed == whole


@pytest.mark.parametrize(
    "end", ["", "]", "]}x", ",]}", ",NaN]}", ',"\\ud800"]}', "],1:2}", "," + "[" * 100_000]
)
def test_a_large_document_with_a_bad_end_is_refused(end):
    with pytest.raises(ChannelError, match="not valid JSON"):
        run_through(parsing((json.dumps(DOCUMENT)[:-2] + end).encode()))


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("^ab?", "a"),
        ("ab*c", "ac"),
        ("ab{0}", "a"),
        (r"a\.?", "a"),
        (r"^a\.b$", "a.b"),
        ("ab|c", "c"),
        ("^ab|c", "xc"),
        ("ab$", "xab"),
        ("ab.c", "abxc"),
        ("(?i)ab", "AB"),
    ],
)
def test_the_quick_check_of_a_pattern_turns_away_no_match(pattern, name):
    stored = StoredPattern(pattern)
    assert stored.search(name)
    assert stored.required_text in name
    assert name.startswith(stored.required_text) or not stored.is_anchored
