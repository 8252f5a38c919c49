"""Write a stopped cluster to `fixtures/format-N`: PYTHONPATH=tests python -m cluster.write_fixture

Each archive holds the data directories of three nodes, and `etcd.json`: the time of writing, etcd's
revision, and its keys as its gateway lists them. Once a format is released, its archives stay as
they are, for later releases to open. Those of format 1 were written by commit 23437eb.
"""

import base64
import json
import tempfile
import time
import zipfile
from contextlib import closing
from pathlib import Path

import httpx
from cluster.conftest import ThreeNodes

from amqp_server.persistence.recovery import FORMAT_VERSION
from support.amqp import QUORUM, get, publish
from support.operating import connect, wait_for_queue
from support.waiting import wait_until

FIXTURES = Path(__file__).with_name("fixtures")
ENDINGS = "stopped", "killed"
SOON_MS = 3600 * 1000
TEN_YEARS_MS = 3650 * 24 * 3600 * 1000
SUBSCRIBER = {"x-client-id": "billing"}
LARGE = b"large " * 20_000


def call_etcd(etcd, path, **body):
    response = httpx.post(f"{etcd.url}/v3/{path}", json=body, trust_env=False, timeout=30)
    return response.raise_for_status().json()


def _send(channel, key, *bodies, **options):
    publish(channel, key, *bodies, delivery_mode=2, **options)


def _add_users(api):
    api.put("vhosts", "shop")
    api.put("users", "alice", password="secret", tags="monitoring")
    api.put("permissions", "shop", "alice", configure="^alice", write=".*", read=".*")


def _add_queue_that_failed_over(cluster):
    n1, n2, _ = cluster.nodes
    cluster.set_policy("mirrored", "exactly", 2)
    channel = connect(n1)
    channel.queue_declare("mirrored", durable=True)
    leader, _ = cluster.holders("mirrored", 2)
    _send(channel, "mirrored", b"acknowledged", b"before the failover", LARGE)
    channel.basic_ack(get(channel, "mirrored").tag)
    _send(channel, "mirrored", b"just before it")
    leader.kill()
    cluster.wait_for("mirrored", lambda queue: queue["node"] != "n1")
    cluster.mend()
    cluster.holders("mirrored", 2)
    _send(connect(n2), "mirrored", b"after it")


def _add_bound_queues(cluster):
    _, n2, n3 = (connect(node) for node in cluster.nodes)
    n2.queue_declare("quorum", durable=True, arguments=QUORUM)
    n3.queue_declare("unmirrored", durable=True)
    n3.queue_declare("deleted", durable=True)
    n3.queue_delete("deleted")
    n2.exchange_declare("events", "topic", durable=True)
    n2.exchange_bind("amq.topic", "events", "#")
    for queue in "quorum", "unmirrored":
        n2.queue_bind(queue, "events", "order.*")
    n3.basic_consume("audit", print, arguments=SUBSCRIBER | {"x-topic": "order.#"})
    n3.connection.close()
    cluster.holders("quorum", 3)
    _send(n2, "order.placed", b"first", LARGE, b"last", exchange="events", headers={"shop": 7})


def _add_retries(cluster):
    channel = connect(cluster.nodes[0])
    for queue, wait_ms in ("retries.soon", SOON_MS), ("retries.late", TEN_YEARS_MS):
        retry = {"x-delayed-retry-type": "all", "x-delayed-retry-min": wait_ms}
        channel.queue_declare(queue, durable=True, arguments=QUORUM | retry)
        cluster.holders(queue, 3)
        _send(channel, queue, b"failed once")
        channel.basic_nack(get(channel, queue).tag)
        wait_for_queue(cluster.api(), queue, messages_delayed=1)
        _send(channel, queue, b"untried")  # its confirm shows that the mirrors have the nack too


def _add_delayed_messages(cluster):
    n1, n2, _ = (connect(node) for node in cluster.nodes)
    arguments = {"x-delayed-type": "direct"}
    n1.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
    n1.queue_declare("reminders", durable=True, arguments=QUORUM)
    n1.queue_bind("reminders", "later", "remind")
    cluster.holders("reminders", 3)
    for name, channel in (b"n1", n1), (b"n2", n2):
        for when, delay_ms in (b"late", TEN_YEARS_MS), (b"soon", SOON_MS):
            bodies = [b"%s %s %d" % (when, name, number) for number in range(3)]
            _send(channel, "remind", *bodies, exchange="later", headers={"x-delay": delay_ms})


def _read_etcd_once_leases_end(etcd):
    everything = base64.b64encode(b"\0").decode()

    def read():
        answer = call_etcd(etcd, "kv/range", key=everything, range_end=everything)
        return not any("lease" in entry for entry in answer["kvs"]) and answer

    answer = wait_until(read)
    return {"time": time.time(), "revision": answer["header"]["revision"], "kvs": answer["kvs"]}


def _pack(cluster, target):
    with zipfile.ZipFile(target, "w", zipfile.ZIP_LZMA) as archive:
        keys = _read_etcd_once_leases_end(cluster.etcd)
        archive.writestr("etcd.json", json.dumps(keys, indent=1))
        for path in sorted(cluster.folder.glob("node*/data/*")):
            if not path.name.startswith("reserve"):
                archive.write(path, path.relative_to(cluster.folder))


def write_fixture(ending):
    target = FIXTURES / f"format-{FORMAT_VERSION}" / f"{ending}.zip"
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, closing(ThreeNodes(Path(folder))) as cluster:
        cluster.start(3)
        _add_users(cluster.api())
        _add_queue_that_failed_over(cluster)
        _add_bound_queues(cluster)
        _add_retries(cluster)
        _add_delayed_messages(cluster)
        for node in cluster.nodes:
            if ending == "killed":
                node.kill()
            else:
                assert node.stop() == 0
        _pack(cluster, target)


if __name__ == "__main__":
    for each in ENDINGS:
        write_fixture(each)
