"""Three nodes that the tests of a module share. Whatever a test harms is mended for the next."""

import base64
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import msgpack
import pytest

from support.amqp import unique_name
from support.api import Api
from support.cluster import Cluster
from support.operating import PATIENCE_S, connect, wait_for_nodes
from support.process import BrokerProcess
from support.waiting import wait_until


class ThreeNodes(Cluster):
    def named(self, name):
        return self.nodes[int(name.removeprefix("n")) - 1]

    def api(self, node=None):
        return Api((node or next(n for n in self.nodes if n.process.poll() is None)).http_url)

    def set_policy(self, queue, mode, parameter=None):
        definition = {"ha-mode": mode} | ({} if parameter is None else {"ha-params": parameter})
        self.api().put("policies", "/", queue, pattern=f"^{queue}$", definition=definition)

    def declare(self, node, *policy, durable=True, name=None, **options):
        """A new queue on that node, once it has all its copies."""
        name = name or unique_name()
        if policy:
            self.set_policy(name, *policy)
        with closing(connect(node).connection) as connection:
            connection.channel().queue_declare(name, durable=durable, **options)
        self.wait_for(name, lambda queue: queue.get("copies_missing") == 0)
        return name

    def wait_for(self, name, condition):
        """The queue as the API shows it, once it meets the condition."""
        api = self.api()

        def read():
            queue = api.get("queues", "/", name)
            return condition(queue) and queue

        return wait_until(read, PATIENCE_S)

    def holders(self, name, count):
        """Wait until just so many nodes have the queue, all in sync. The leader is first."""

        def is_so(queue):
            in_sync = queue["synchronised_slave_nodes"]
            is_up = queue["state"] not in ("down", "unreachable")
            return is_up and len(in_sync) == count - 1 and in_sync == queue["slave_nodes"]

        queue = self.wait_for(name, is_so)
        return [self.named(each) for each in [queue["node"], *queue["synchronised_slave_nodes"]]]

    @contextmanager
    def pausing(self, *paused):
        for each in paused:
            each.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for each in paused:
                each.process.send_signal(signal.SIGCONT)

    def crash_all(self):
        """So that every copy stays in the in-sync set."""
        with self.pausing(*self.nodes):
            for node in self.nodes:
                node.kill()
        self.expire_leases("n1", "n2", "n3")

    def _leases(self, names):
        start, end = (
            base64.b64encode(b"/amqp-server/default/live" + x).decode() for x in (b"/", b"0")
        )
        entries = self.etcd.call("kv/range", key=start, range_end=end).get("kvs", [])
        return [
            e["lease"] for e in entries if msgpack.unpackb(base64.b64decode(e["value"]))[1] in names
        ]

    def expire_leases(self, *names):
        """Sooner than they would by themselves."""
        for lease in self._leases(names):
            self.etcd.call("lease/revoke", ID=lease)

    @contextmanager
    def keeping_lease(self, name):
        """So that whatever happens meanwhile has not waited for its end."""
        [lease], is_over = self._leases([name]), threading.Event()

        def renew():
            while not is_over.wait(0.2):
                assert "TTL" in self.etcd.call("lease/keepalive", ID=lease)["result"]

        with ThreadPoolExecutor() as pool:
            renewing = pool.submit(renew)
            try:
                yield
            finally:
                is_over.set()
        renewing.result()

    def mend(self):
        if self.etcd.process.poll() is not None:
            self.etcd.start()
        stopped = [n for n in self.nodes if n.process is None or n.process.poll() is not None]
        with ThreadPoolExecutor() as pool:
            list(pool.map(BrokerProcess.start, stopped))
        for node in self.nodes:
            wait_for_nodes(self.api(node), n1=True, n2=True, n3=True)


@pytest.fixture(scope="module")
def _three(tmp_path_factory):
    with closing(ThreeNodes(tmp_path_factory.mktemp("three"))) as cluster:
        cluster.start(3)
        yield cluster


@pytest.fixture
def three(_three):
    _three.mend()
    return _three


@pytest.fixture
def own_three(tmp_path):
    """For a test whose harm can't be mended, or that must know every queue."""
    with closing(ThreeNodes(tmp_path)) as cluster:
        cluster.start(3)
        yield cluster
