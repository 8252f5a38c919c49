"""A cluster to try things on: etcd and several nodes, as child processes on loopback.

A node that dies is not restarted and the rest carry on, so that failover can be tried.
"""

import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from amqp_server.management.cli.configuration import ENV_PREFIX
from amqp_server.testing.process import reserve_port

Child = subprocess.Popen[bytes]

_POLL_S = 0.05
_START_S = 120
_STOP_S = 20


class DevError(Exception):
    """The cluster can't start or go on. The text is for a person."""


def _spawn(command: list[str], log_path: Path) -> Child:
    """Start a child in its own session, so that Ctrl-C reaches only us. We stop it in order."""
    env = {k: v for k, v in os.environ.items() if not k.startswith((ENV_PREFIX, "ETCD_"))}
    with log_path.open("wb") as log:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=env,
            start_new_session=True,
        )


def _stop(children: dict[str, Child]) -> None:
    for child in children.values():
        child.terminate()
    for child in children.values():
        with suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_S)
        child.kill()
        child.wait()


class _DevCluster:
    def __init__(self, folder: Path, etcd_ports: list[int], say: Callable[[str], None]) -> None:
        self.etcd: dict[str, Child] = {}
        self.nodes: dict[str, Child] = {}
        self.is_stopping = False
        self._folder = folder
        self._say = say
        self._etcd_url, self._peer_url = (f"http://127.0.0.1:{port}" for port in etcd_ports)
        self._secret = secrets.token_hex(16)

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def start_etcd(self) -> None:
        options = {
            "data-dir": self._folder / "etcd",
            "listen-client-urls": self._etcd_url,
            "advertise-client-urls": self._etcd_url,
            "listen-peer-urls": self._peer_url,
            "initial-advertise-peer-urls": self._peer_url,
            "initial-cluster": f"default={self._peer_url}",
        }
        command = ["etcd", *(f"--{name}={value}" for name, value in options.items())]
        self.etcd["etcd"] = _spawn(command, self._log("etcd"))

    def start_node(self, name: str, port: int, http_port: int) -> None:
        settings = {
            "node-name": name,
            "data-dir": name,
            "port": port,
            "http-port": http_port,
            "etcd": self._etcd_url,
            "cluster-port": 0,
            "cluster-secret": self._secret,
        }
        config = self._folder / f"{name}.toml"
        config.touch(0o600)
        config.write_text("".join(f"{key} = {json.dumps(it)}\n" for key, it in settings.items()))
        command = [sys.executable, "-P", "-m", "amqp_server", "serve", "--config", str(config)]
        self.nodes[name] = _spawn(command, self._log(name))

    def _read_log(self, name: str) -> str:
        return self._log(name).read_text(errors="replace")

    def _require_running(self, children: dict[str, Child]) -> None:
        for name, child in children.items():
            if child.poll() is not None:
                last_line = self._read_log(name).strip().rpartition("\n")[2]
                raise DevError(f"{name} has stopped: {last_line.removeprefix('Error: ')}")

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_S
        while not (self.is_stopping or all("Ready." in self._read_log(n) for n in self.nodes)):
            self._require_running(self.etcd | self.nodes)
            if time.monotonic() > deadline:
                raise DevError(f"the nodes were not ready within {_START_S} s")
            time.sleep(_POLL_S)

    def announce(self) -> None:
        self._say(f"  etcd  {self._etcd_url}  pid {self.etcd['etcd'].pid}")
        for name, child in self.nodes.items():
            urls = re.findall(r"^  (?:AMQP|HTTP) +(\S+)", self._read_log(name), re.MULTILINE)
            self._say(f"  {name:4}  {'  '.join(urls)}  pid {child.pid}")
        self._say(f"  Data and logs are in {self._folder}")
        self._say("Ready. Ctrl-C stops them all.")

    def watch(self) -> None:
        while not self.is_stopping:
            self._require_running(self.etcd)
            for name in [name for name, child in self.nodes.items() if child.poll() is not None]:
                del self.nodes[name]
                config = shlex.quote(str(self._folder / f"{name}.toml"))
                self._say(f"{name} has stopped. To start it: amqp-server serve --config {config}")
            time.sleep(_POLL_S)


def run_cluster(
    count: int, port: int, http_port: int, folder: Path | None, say: Callable[[str], None]
) -> None:
    """Run the cluster until a signal comes. Raises `DevError` or `OSError`."""
    if shutil.which("etcd") is None:
        raise DevError(
            "etcd is not installed; try `apt install etcd-server` or `brew install etcd`"
        )
    with ExitStack() as stack:
        folder = folder or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="amqp-dev-"))
        )
        folder.mkdir(0o700, parents=True, exist_ok=True)
        etcd_ports = [stack.enter_context(reserve_port()).getsockname()[1] for _ in range(2)]
        cluster = _DevCluster(folder.absolute(), etcd_ports, say)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, lambda *_: setattr(cluster, "is_stopping", True))
        stack.callback(_stop, cluster.etcd)
        stack.callback(_stop, cluster.nodes)
        cluster.start_etcd()
        for at in range(count):
            cluster.start_node(f"n{at + 1}", port and port + at, http_port and http_port + at)
        cluster.wait_until_ready()
        if not cluster.is_stopping:
            cluster.announce()
        cluster.watch()
