"""A real etcd and real nodes, on loopback."""

import os
import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from support.ports import reserved_ports
from support.process import BrokerProcess
from support.waiting import wait_until

SECRET = {"AMQP_SERVER_CLUSTER_SECRET": "a secret for tests"}


def lacking(what):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            lacking(program)


class EtcdProcess:
    """Options are etcd's own. `tls` is two files: a CA, and a certificate with its key."""

    def __init__(self, folder, *options, name="default", tls=None):
        require("etcd")
        self.folder, self.name, self.options = folder, name, options
        self.url, self.peer_url = (f"http://127.0.0.1:{port}" for port in reserved_ports(self, 2))
        self.members = [self]
        self.process = None
        self._verify = True
        if tls:
            ca, cert = tls
            self.url = self.url.replace("http:", "https:")
            self.options += (f"--trusted-ca-file={ca}", f"--cert-file={cert}", f"--key-file={cert}")
            self._verify = ssl.create_default_context(cafile=ca)
            self._verify.load_cert_chain(cert)

    def _identity(self):
        return [
            f"--name={self.name}",
            f"--data-dir={self.folder / 'etcd'}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            "--initial-cluster=" + ",".join(f"{m.name}={m.peer_url}" for m in self.members),
        ]

    def launch(self):
        options = {
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": self.peer_url,
            "heartbeat-interval": 20,
            "election-timeout": 100,
        }
        command = ["etcd", *self._identity(), *(f"--{k}={v}" for k, v in options.items())]
        with (self.folder / "etcd.log").open("a") as log:
            self.process = subprocess.Popen([*command, *self.options], stdout=log, stderr=log)

    def start(self):
        self.launch()
        wait_until(self.is_healthy, 60)
        return self

    def is_healthy(self):
        assert self.process.poll() is None, (self.folder / "etcd.log").read_text()
        with suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/health", verify=self._verify, trust_env=False).is_success
        return False

    def call(self, path, **body):
        return httpx.post(f"{self.url}/v3/{path}", json=body, trust_env=False).json()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def save_snapshot(self):
        _etcdctl(f"--endpoints={self.url}", "snapshot", "save", self.folder / "snapshot.db")

    def restore(self):
        """Start again from the saved snapshot."""
        self._discard()
        _etcdctl("snapshot", "restore", self.folder / "snapshot.db", *self._identity())
        self.start()

    def wipe(self):
        """Start again with no data."""
        self._discard()
        self.start()

    def _discard(self):
        self.kill()
        shutil.rmtree(self.folder / "etcd")


def _etcdctl(*arguments):
    require("etcdctl")
    env = os.environ | {"ETCDCTL_API": "3"}
    result = subprocess.run(["etcdctl", *arguments], capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr


class ThreeMemberEtcd:
    """It stands in for an `EtcdProcess` in a `Cluster`. Its `url` lists all three."""

    def __init__(self, folder):
        timing = "--heartbeat-interval=50", "--election-timeout=500"
        self.members = [EtcdProcess(folder / name, *timing, name=name) for name in "abc"]
        for member in self.members:
            member.folder.mkdir()
            member.members = self.members
        self.url = ",".join(member.url for member in self.members)

    def start(self):
        for member in self.members:
            member.launch()
        wait_until(lambda: all(member.is_healthy() for member in self.members), 60)
        return self

    def leader(self):
        """All members must be running."""

        def is_leader(member):
            status = member.call("maintenance/status")
            return status.get("leader") == status["header"]["member_id"]

        return wait_until(lambda: next(filter(is_leader, self.members), None))

    def kill(self):
        for member in self.members:
            member.kill()


class Cluster:
    """Nodes are named n1, n2, ... and are `BrokerProcess`es."""

    def __init__(self, folder, etcd=None):
        self.folder = folder
        self.etcd = (etcd or EtcdProcess(folder)).start()
        self.nodes = []

    def add(self, *options, name=None):
        """Make a node without starting it."""
        number = len(self.nodes) + 1
        folder = self.folder / f"node{number}"
        folder.mkdir()
        name = name or f"n{number}"
        joining = ["--etcd", self.etcd.url, "--node-name", name, "--cluster-port", 0]
        self.nodes.append(BrokerProcess(folder, *joining, *options, env=dict(SECRET)))
        return self.nodes[-1]

    def start(self, count, *options):
        nodes = [self.add(*options) for _ in range(count)]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(BrokerProcess.start, nodes))

    def close(self):
        started = [node for node in self.nodes if node.process]
        for node in started:
            node.kill()
        self.etcd.kill()
        for node in started:
            assert "Traceback" not in node.log, node.log
