"""A real etcd and real nodes, on loopback."""

import os
import shutil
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
    def __init__(self, folder):
        require("etcd")
        self.folder = folder
        self.url, self.peer_url = (f"http://127.0.0.1:{port}" for port in reserved_ports(self, 2))
        self.process = None

    def start(self):
        options = {
            "data-dir": self.folder / "etcd",
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
            "initial-cluster": f"default={self.peer_url}",
            "heartbeat-interval": 20,
            "election-timeout": 100,
        }
        command = ["etcd", *(f"--{name}={value}" for name, value in options.items())]
        with (self.folder / "etcd.log").open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(self._is_healthy, 60)
        return self

    def _is_healthy(self):
        assert self.process.poll() is None, (self.folder / "etcd.log").read_text()
        with suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        return False

    def kill(self):
        self.process.kill()
        self.process.wait()


class Cluster:
    """Nodes are named n1, n2, ... and are `BrokerProcess`es."""

    def __init__(self, folder):
        self.folder = folder
        self.etcd = EtcdProcess(folder).start()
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
