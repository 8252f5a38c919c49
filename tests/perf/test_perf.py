"""`amqp-server perf`, as a real process against a real broker."""

import json
import signal
import subprocess
from contextlib import closing

import pytest
import trustme

from amqp_server.client.address import parse_url
from amqp_server.management.perf.errors import LoadError
from amqp_server.management.perf.load import prepared
from amqp_server.management.perf.report import percentiles
from amqp_server.management.perf.traffic import Producer, Tally
from amqp_server.management.perf.workload import Workload
from amqp_server.wire.output import Output
from support.api import Api
from support.load import LoadClient
from support.process import COMMAND


def perf(*arguments):
    return subprocess.run([*COMMAND, "perf", *map(str, arguments)], capture_output=True, text=True)


def names(broker):
    with closing(Api(broker.http_url)) as api:
        return [item["name"] for item in api.get("queues") + api.get("exchanges")]


@pytest.mark.parametrize(
    "settings",
    [
        {"producers": 2, "consumers": 2, "channels": 3, "confirm": 7, "persistent": True},
        {"exchange_type": "direct", "queues": 3, "transaction": 7, "auto_ack": True},
        {"exchange_type": "fanout", "queues": 3, "window": 1, "size_bytes": 16},
        {"exchange_type": "topic", "queues": 2, "bindings": 25, "properties": True},
        {"exchange_type": "headers", "queues": 3, "priorities": 2, "requeue": True},
        {"exchange_type": "x-consistent-hash", "queues": 3, "backlog": True, "confirm": 10},
        {"delay_ms": 1, "dead_letter_ms": 1, "rate": 5000},
        {"size_bytes": 300_000},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_each_kind_of_load_delivers_every_message(shared_broker, settings):
    workload = Workload(count=60, **settings)
    with prepared(parse_url(shared_broker.url), workload) as load:
        reports = list(load.phases())
    assert (reports[0].published, reports[-1].delivered) == (60, 60 * workload.copies)
    assert reports[0].confirmed == (60 if workload.confirm or workload.transaction else 0)


def test_a_message_that_comes_twice_does_not_hide_one_that_is_lost(shared_broker):
    workload = Workload(count=5, backlog=True, confirm=5)
    with prepared(parse_url(shared_broker.url), workload) as load:
        phases, (queue,) = load.phases(), load.topology.queues
        next(phases)
        with LoadClient(shared_broker.url) as thief:
            _, (_, second) = thief.get(queue), thief.get(queue)
            thief.publish(queue, second.pieces[0])
            thief.publish(queue, second.pieces[0])
            thief.sync()
        with pytest.raises(LoadError, match="lost, repeated or changed"):
            next(phases)


def test_it_speaks_tls_prints_json_and_leaves_only_what_was_there(start_broker, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "server.pem"
    )
    broker = start_broker("--tls-cert", pem, "--tls-key", pem, "--tls-port", 0, "--https-port", 0)
    with LoadClient(broker.url) as client:
        client.declare("perf.mine")
    before, url = names(broker), f"amqps://127.0.0.1:{broker.tls_port}"
    result = perf(url, "--ca-file", ca, "-n", 200, "-s", 50_000, "-t", "topic", "--json")
    total = json.loads(result.stdout)["total"]
    assert total["delivered"] == 200
    assert 0 < total["latency_us"]["p50"] <= total["latency_us"]["max"]
    assert names(broker) == before
    assert "certificate verify failed" in perf(url).stderr


def test_an_interrupted_run_has_shown_live_rates_and_cleans_up(start_broker):
    broker = start_broker()
    before = names(broker)
    command = [*COMMAND, "perf", broker.url, "--rate", "50", "--duration", "100"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        line = process.stderr.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130
    assert line.startswith("sent ")
    assert names(broker) == before


def test_dropped_messages_fail_the_run(shared_broker):
    dropping = ["-a", "x-max-length=3", "--backlog", "-c", 10, "-n", 10, "--timeout", 3]
    result = perf(shared_broker.url, *dropping)
    assert result.returncode == 1
    assert "7 of 10 deliveries are missing" in result.stderr


def test_a_duration_that_is_not_a_number_is_refused(shared_broker):
    result = perf(shared_broker.url, "--duration", "nan")
    assert result.returncode == 2
    assert "'nan' is not a number" in result.stderr


def test_a_wrong_password_is_refused_and_not_shown(shared_broker):
    result = perf(shared_broker.url.replace(":guest@", ":s3cret@"))
    assert result.returncode == 4
    assert "ACCESS_REFUSED" in result.stderr
    assert "s3cret" not in result.stderr


def test_a_producer_stops_at_its_limit_of_unconfirmed_messages():
    producer = Producer(1, [[b""]], b"", limit=6, commits=False)
    assert producer.publish(Output(), Tally(), 100, b"") == 6
    producer.window.confirm(2, True)
    assert producer.publish(Output(), Tally(), 100, b"") == 2


def test_percentiles_go_by_nearest_rank():
    expected = {"p50": 1, "p95": 2, "p99": 2, "p99.9": 30, "max": 400}
    assert percentiles({400: 1, 1: 500, 2: 490, 30: 9}) == expected
