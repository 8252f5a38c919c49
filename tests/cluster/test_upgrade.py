"""A cluster that an earlier release wrote opens whole, and stays so.

Due times are absolute, so the nodes run with their wall clocks set from the time of writing.
"""

import base64
import json
import os
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import groupby
from pathlib import Path

import pika
import pytest
from cluster.conftest import ThreeNodes
from cluster.write_fixture import FIXTURES, LARGE, SUBSCRIBER, call_etcd

from support.amqp import Consumer, channel_error, drain, drain_bodies, publish, queue_exists
from support.operating import connect, wait_for_queue
from support.process import BrokerProcess

CLOCK_FAULTS = Path(__file__).parents[1] / "pressure" / "faults"
ORDERS = [b"first", LARGE, b"last"]
COPIES = {"mirrored": 2, "quorum": 3, "retries.soon": 3, "retries.late": 3, "reminders": 3}


class OldCluster(ThreeNodes):
    def unpack(self, path):
        search_path = os.pathsep.join(filter(None, [str(CLOCK_FAULTS), os.getenv("PYTHONPATH")]))
        for _ in range(3):
            self.add().env |= {"PYTHONPATH": search_path, "FAULT_SWITCHES": str(self.folder)}
        with zipfile.ZipFile(path) as archive:
            archive.extractall(self.folder)
        saved = json.loads((self.folder / "etcd.json").read_text())
        self._written_s = saved["time"]
        self._load_etcd(saved["kvs"], int(saved["revision"]))

    def _load_etcd(self, entries, last_revision):
        """Each key gets the revision that it had, since the nodes have stored those."""
        padding = base64.b64encode(b"/padding").decode()
        entries = sorted(entries, key=lambda entry: int(entry["mod_revision"]))
        writes = {
            int(revision): [{"key": each["key"], "value": each.get("value", "")} for each in group]
            for revision, group in groupby(entries, lambda entry: entry["mod_revision"])
        }
        for revision in range(2, last_revision + 1):  # a new etcd is at revision 1
            puts = [{"request_put": put} for put in writes.get(revision, [{"key": padding}])]
            answer = call_etcd(self.etcd, "kv/txn", success=puts)
            assert int(answer["header"]["revision"]) == revision

    def start_after(self, days):
        """Start all nodes, so many days after the writing, and wait until all copies are made."""
        step = self.folder / "step"
        step.unlink(missing_ok=True)
        step.symlink_to(str(self._written_s + days * 24 * 3600 - time.time()))
        with ThreadPoolExecutor() as pool:
            list(pool.map(BrokerProcess.start, self.nodes))
        self.mend()
        for queue, copies in COPIES.items():
            self.holders(queue, copies)

    def stop(self):
        assert [node.stop() for node in self.nodes] == [0, 0, 0]


@pytest.fixture(
    params=sorted(FIXTURES.glob("*/*.zip")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def old(request, tmp_path):
    with closing(OldCluster(tmp_path)) as cluster:
        cluster.unpack(request.param)
        yield cluster


def take(cluster, queue, total):
    """All that the queue has, once that is so many."""
    wait_for_queue(cluster.api(), queue, messages_ready=total)
    return drain(connect(cluster.nodes[-1]), queue)


def take_bodies(cluster, queue, total):
    return [message.body for message in take(cluster, queue, total)]


def check_definitions(cluster):
    for node in cluster.nodes:
        credentials = pika.PlainCredentials("alice", "secret")
        alice = connect(node, virtual_host="shop", credentials=credentials)
        alice.queue_declare("alice.own")
        with channel_error(403):
            alice.queue_declare("other")
        assert not queue_exists(connect(node).connection, "deleted")
        users = {user["name"]: user["tags"] for user in cluster.api(node).get("users")}
        assert users == {"alice": ["monitoring"], "guest": ["administrator"]}
        assert cluster.api(node).get("queues", "/", "mirrored")["policy"] == "mirrored"


def check_queues(cluster):
    channel = connect(cluster.nodes[0])
    publish(channel, "order.paid", b"new", exchange="events", delivery_mode=2)
    for queue in "quorum", "unmirrored":
        messages = take(cluster, queue, 4)
        assert [message.body for message in messages] == [*ORDERS, b"new"]
        assert messages[0].headers["shop"] == 7
    subscriber = Consumer(channel, "audit", arguments=SUBSCRIBER, auto_ack=True)
    assert subscriber.wait_for_bodies(4) == [*ORDERS, b"new"]
    expected = [b"before the failover", LARGE, b"just before it", b"after it"]
    assert take_bodies(cluster, "mirrored", 4) == expected


def check_retry(cluster, queue, total):
    retried = take(cluster, queue, total)[0]
    assert (retried.body, retried.headers["x-delivery-count"]) == (b"failed once", 1)


def check_reminders(cluster, when):
    expected = [b"%s %s %d" % (when, node, at) for node in (b"n1", b"n2") for at in range(3)]
    assert sorted(take_bodies(cluster, "reminders", 6)) == expected


@pytest.mark.parametrize("restarts", [0, 1], ids=["at once", "after a restart"])
def test_it_opens_whole_and_what_waits_arrives_when_due(old, restarts):
    old.start_after(days=1)
    for _ in range(restarts):
        wait_for_queue(old.api(), "reminders", messages_ready=6)
        old.stop()
        old.start_after(days=2)
    check_definitions(old)
    check_queues(old)
    check_retry(old, "retries.soon", 2)
    assert take_bodies(old, "retries.late", 1) == [b"untried"]
    check_reminders(old, b"soon")

    old.stop()
    old.start_after(days=3651)
    check_retry(old, "retries.late", 1)
    check_reminders(old, b"late")
    for queue in [*COPIES, "unmirrored"]:
        assert drain_bodies(connect(old.nodes[0]), queue) == []
