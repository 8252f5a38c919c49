"""Start each kind of broker on free ports of loopback, with its data in a temporary folder."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil
import trustme

from harness import ROOT
from harness.processes import process_cpu_s
from support.api import Api
from support.cluster import Cluster
from support.load import LoadClient
from support.ports import reserved_ports
from support.process import COMMAND, BrokerProcess
from support.raw import RawClient
from support.waiting import wait_until

OURS, RABBITMQ = "amqp-server", "RabbitMQ"
_START_S = 300  # the first start installs RabbitMQ


@dataclass
class Broker:
    """Of one that was running already, only the first three are known."""

    name: str
    url: str
    pids: list  # whose processor time counts: its own first, then the rest of its cluster
    http_url: str = ""
    tls_url: str = ""
    ca_file: Path | None = None
    data_dir: Path | None = None
    node: str = ""
    launch_s: float = 0  # from starting the process to a client's open channel
    control: list = field(default_factory=list)  # its command line tool

    def cpu_s(self):
        return sum(map(process_cpu_s, self.pids))

    def get(self, *segments):
        with closing(Api(self.http_url)) as api:
            return api.get(*segments)

    def describe(self):
        with closing(RawClient(self.url)) as client:
            return "{product} {version} ({platform})".format(**client.greet().server_properties)


@contextmanager
def _workplace():
    """A folder, and a stack that is unwound before the folder goes, also on SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="benchmark") as folder, ExitStack() as stack:
        yield Path(folder), stack


def _certificates(folder):
    authority, ca_file, pem = trustme.CA(), folder / "ca.pem", folder / "server.pem"
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    return ca_file, pem


def _url(scheme, port):
    return f"{scheme}://guest:guest@127.0.0.1:{port}"


def _accepts(url):
    with suppress(OSError):
        LoadClient(url).close()
        return True
    return False


def _ours(process, **known):
    control = ["env", f"AMQP_SERVER_URL={process.http_url}", *COMMAND]
    known |= {"data_dir": process.data_dir, "control": control}
    return Broker(OURS, process.url, [process.process.pid], process.http_url, **known)


@contextmanager
def our_broker(compiled=True):
    """The installed build, or else the checkout's source."""
    with _workplace() as (folder, stack):
        ca_file, pem = _certificates(folder)
        tls = ["--tls-cert", pem, "--tls-key", pem, "--tls-port", 0, "--https-port", 0]
        process = BrokerProcess(folder, *tls, env={} if compiled else {"PYTHONPATH": str(ROOT)})
        stack.callback(lambda: process.process and process.kill())
        started = time.perf_counter()
        LoadClient(process.start().url).close()
        launch_s = time.perf_counter() - started
        tls_url = _url("amqps", process.tls_port)
        yield _ours(process, launch_s=launch_s, tls_url=tls_url, ca_file=ca_file)


def _sees(node, count):
    time.sleep(0.1)
    return sum(bool(each.get("running")) for each in node.get("nodes")) == count


def _together(nodes):
    """Wait until each node says that all are running."""
    pids = [node.pids[0] for node in nodes]
    for node in nodes:
        node.pids += [pid for pid in pids if pid not in node.pids]
        wait_until(partial(_sees, node, len(nodes)), 60)
    return nodes


@contextmanager
def our_cluster():
    with _workplace() as (folder, _), closing(Cluster(folder)) as cluster:
        nodes = [_ours(process, node=f"n{n}") for n, process in enumerate(cluster.start(3), 1)]
        for node in _together(nodes):
            node.pids.append(cluster.etcd.process.pid)
        yield nodes


def _stop_port_mapper(port):
    """Erlang leaves this daemon behind. It agrees to stop once it has seen its nodes go."""

    def is_gone():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 5) as connection:
            connection.sendall(b"\0\1k")
            return connection.recv(2) == b"OK"
        return True

    wait_until(is_gone)


def _kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class _RabbitNode:
    def __init__(self, folder, port, http_port, tls_port):
        self.state = folder / str(port)
        self.name = f"conformance-{port}@localhost"  # as .ci/rabbitmq names it
        self.ports = port, http_port, tls_port

    def launch(self, settings, cookie, env):
        port, http_port, tls_port = self.ports
        (extra := self.state / "conf.d").mkdir(parents=True)
        settings = settings | {"listeners.ssl.default": f"127.0.0.1:{tls_port}"}
        (extra / "more.conf").write_text("".join(f"{k} = {v}\n" for k, v in settings.items()))
        (self.state / ".erlang.cookie").touch(0o600)
        (self.state / ".erlang.cookie").write_text(cookie)
        self.env = env
        self.launched = time.perf_counter()
        with (self.state / "log").open("w") as log:
            self.process = subprocess.Popen(
                [ROOT / ".ci/rabbitmq", self.state, str(port), str(http_port)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | env | {"RABBITMQ_CONFIG_FILES": str(extra)},
                start_new_session=True,
            )
        return self.process

    def _log(self):
        log = (self.state / "log").read_text()
        assert self.process.poll() is None, f"RabbitMQ exited: {log[-2000:]}"
        return log

    def ready(self, ca_file):
        url, http_url, tls_url = map(_url, ["amqp", "http", "amqps"], self.ports)
        wait_until(lambda: self._log() and _accepts(url), _START_S)
        launch_s = time.perf_counter() - self.launched
        wait_until(lambda: "Server startup complete" in self._log(), _START_S)
        install = Path(psutil.Process(self.process.pid).exe()).parents[4]
        env = self.env | {"HOME": self.state, "PATH": f"{install}/bin:{os.environ['PATH']}"}
        tool = install / "lib/rabbitmq/sbin/rabbitmqctl"
        control = ["env", *(f"{k}={v}" for k, v in env.items()), tool, "--node", self.name]
        known = {"node": self.name, "launch_s": launch_s, "control": control}
        return Broker(RABBITMQ, url, [self.process.pid], http_url, tls_url, ca_file, **known)


@contextmanager
def rabbitmq_nodes(count):
    """They have an Erlang port mapper of their own, so no other node on the machine meets them."""
    subprocess.run([ROOT / ".ci/rabbitmq", "--install"], stdout=sys.stderr, check=True)
    with _workplace() as (folder, stack):
        mapper_port, *ports = reserved_ports(stack, 1 + 3 * count)
        stack.callback(_stop_port_mapper, mapper_port)
        nodes = [_RabbitNode(folder, *ports[3 * n : 3 * n + 3]) for n in range(count)]
        ca_file, pem = _certificates(folder)
        settings = {"ssl_options.certfile": pem, "ssl_options.keyfile": pem}
        if count > 1:
            settings["cluster_formation.peer_discovery_backend"] = "classic_config"
            for number, node in enumerate(nodes, 1):
                settings[f"cluster_formation.classic_config.nodes.{number}"] = node.name
        env = {"ERL_EPMD_PORT": str(mapper_port), "ERL_EPMD_ADDRESS": "127.0.0.1"}
        cookie = secrets.token_hex()
        for node in nodes:
            stack.callback(_kill, node.launch(settings, cookie, env))
        brokers = [node.ready(ca_file) for node in nodes]
        yield _together(brokers) if count > 1 else brokers


def wait_for_copies(node, queue, copies):
    """Returns the name of the queue's leader."""

    def leader():
        time.sleep(0.1)
        found = node.get("queues", "/", queue)
        mirrors = found.get("synchronised_slave_nodes")
        held = len(found.get("online") or []) if mirrors is None else 1 + len(mirrors)
        return held == copies and (found.get("leader") or found["node"])

    return wait_until(leader, 30)
