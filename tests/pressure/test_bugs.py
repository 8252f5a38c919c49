"""A bug of ours stops the broker before it sends or stores anything more, wherever it strikes.

Most are planted in a call of the log, which compiled code makes through Python too.
"""

import os
from contextlib import closing

import httpx
import pytest
from pika import spec

from support import operating, raw
from support.amqp import drain_bodies, publish, queue_exists
from support.api import Api
from support.cluster import Cluster
from support.process import BrokerProcess
from support.raw import RawClient

PERSISTENT = b"\x10\x00\x02"
MISTAKE = raw.method_frame(spec.Queue.Declare(queue="absent", passive=True))


def persistent(queue, body):
    header = raw.header_frame(len(body), PERSISTENT)
    return raw.publish_frame(queue) + header + raw.frame(raw.BODY, 1, body)


def confirm_one(broker):
    channel = operating.connect(broker)
    channel.queue_declare("orders", durable=True)
    publish(channel, "orders", b"confirmed", delivery_mode=2)
    channel.connection.close()


@pytest.fixture
def broker(tmp_path, faults):
    broker = BrokerProcess(tmp_path, env=faults.env).start()
    confirm_one(broker)
    yield broker
    broker.kill()


@pytest.fixture
def client(broker):
    with closing(RawClient(broker.url).open()) as client:
        client.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
        yield client


def restart_after_halt(broker):
    """Return a channel to the restarted broker, which has just the one confirmed message."""
    assert broker.process.wait(30) == os.EX_SOFTWARE
    assert broker.log.count("Traceback") == 1
    assert "Error: planted" in broker.log
    assert not list(broker.data_dir.glob("pages-*")), "it made a checkpoint"
    broker.log_path.unlink()
    channel = operating.connect(broker.restart())
    assert drain_bodies(channel, "orders") == [b"confirmed"]
    return channel


@pytest.mark.parametrize("error", [TypeError, OSError])
def test_a_bug_in_handling_a_frame_stops_the_broker(broker, client, faults, error):
    faults.plant_bug(broker, "Logger.info", error)
    client.write(persistent("orders", b"in the same turn"), MISTAKE)
    assert client.frames_until_hang_up() == []
    restart_after_halt(broker)


def test_so_does_the_same_bug_in_a_frame_that_waited_for_a_sync(broker, client, faults):
    faults.plant_bug(broker, "Logger.info")
    declare = raw.method_frame(spec.Queue.Declare(queue="other", durable=True))
    client.write(declare, persistent("orders", b"in the same turn"), MISTAKE)
    assert client.frames_until_hang_up() == []
    restart_after_halt(broker)


def test_a_bug_between_a_death_and_its_dead_letter_loses_neither(broker, client, faults):
    """The dead letter is also routed back to its own queue, which the broker warns of."""
    channel = operating.connect(broker)
    channel.queue_declare("dying", durable=True, arguments={"x-dead-letter-exchange": "amq.fanout"})
    channel.queue_declare("dead", durable=True)
    for queue in "dying", "dead":
        channel.queue_bind(queue, "amq.fanout")
    publish(channel, "dying", b"pushed out", delivery_mode=2)
    channel.connection.close()
    with closing(Api(broker.http_url)) as api:
        api.put("policies", "/", "one", pattern="dying", definition={"max-length": 1})
    faults.plant_bug(broker, "Logger.warning")
    client.write(persistent("dying", b"pushing"), raw.method_frame(spec.Basic.Qos()))
    assert client.frames_until_hang_up() == []
    assert drain_bodies(restart_after_halt(broker), "dying") == [b"pushed out"]


def test_a_bug_in_a_timer_stops_the_broker(broker, faults):
    with closing(RawClient(broker.url).open({"heartbeat": 1})):
        faults.plant_bug(broker, "Logger.log")  # which tells of the missed heartbeats
        restart_after_halt(broker)


def test_a_bug_half_way_through_an_http_request_stops_the_broker(broker, faults):
    with closing(Api(broker.http_url)) as api:
        faults.plant_bug(broker, "Users.set_permissions")  # for its maker, once the vhost is there
        with pytest.raises(httpx.TransportError):
            api.put("vhosts", "half")
    restart_after_halt(broker)
    with closing(Api(broker.http_url)) as api:
        assert [vhost["name"] for vhost in api.get("vhosts")] == ["/"]


def test_a_crash_of_another_task_saves_no_snapshot(broker, faults):
    faults.plant_bug(broker, "Rates._things")
    restart_after_halt(broker)


def test_a_bug_in_an_http_view_costs_that_request_alone(broker, faults):
    with closing(Api(broker.http_url)) as api:
        faults.plant_bug(broker, "whoami", KeyError)
        assert api.request("GET", "whoami").status_code == 500
        assert api.get("whoami")["name"] == "guest"
    assert "in whoami" in broker.log
    assert "KeyError:" not in broker.log, "the text of a KeyError may be a password"
    assert broker.stop() == 0


@pytest.mark.parametrize("function", ["stored", "DefinitionLog.commit"], ids=["action", "task"])
def test_a_node_of_a_cluster_keeps_the_same_rule(tmp_path, faults, function):
    with closing(Cluster(tmp_path)) as cluster:
        node = cluster.add()
        node.env |= faults.env
        confirm_one(node.start())
        with closing(Api(node.http_url)) as api:
            faults.plant_bug(node, function)
            with pytest.raises(httpx.TransportError):
                api.put("queues", "/", "half", durable=True)
        assert not queue_exists(restart_after_halt(node).connection, "half")
