"""Run the installed broker as a real process, on free ports."""

import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

from support.ports import reserved_ports

COMMAND = [sys.executable, "-P", "-m", "amqp_server"]


class BrokerProcess:
    """One data directory and the broker on it. A restart keeps the directory and the ports."""

    def __init__(self, folder, *options, env=None):
        self.data_dir = Path(folder) / "data"
        self.log_path = Path(folder) / "broker.log"
        self.options = [str(option) for option in options]
        self.env = env or {}
        self.command = COMMAND
        self.port, self.http_port = reserved_ports(self, 2)
        self.tls_port = 0
        self.banner = ""
        self.process = None

    @property
    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"

    @property
    def http_url(self):
        return f"http://guest:guest@127.0.0.1:{self.http_port}"

    @property
    def log(self):
        return self.log_path.read_text()

    def launch(self):
        """Start the process, without waiting for its banner."""
        ports = ["--port", str(self.port), "--http-port", str(self.http_port)]
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                [*self.command, "serve", *ports, "--data-dir", str(self.data_dir), *self.options],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | self.env,
            )
        self.banner = ""

    def is_ready(self):
        """Whether a launched broker has printed its banner by now. Raises if it exits instead."""
        while "Ready" not in self.banner and select.select([self.process.stdout], [], [], 0)[0]:
            if not (printed := os.read(self.process.stdout.fileno(), 4096)):
                raise RuntimeError(f"the broker exited with {self.stop()}: {self.log}")
            self.banner += printed.decode(errors="replace")
        return "Ready" in self.banner

    def start(self):
        """Return once the broker accepts connections."""
        self.launch()
        while "Ready" not in self.banner:
            line = self.process.stdout.readline()
            if not line:
                raise RuntimeError(f"the broker exited with {self.stop()}: {self.log}")
            self.banner += line
        ports = {
            scheme: int(port) for scheme, port in re.findall(r"(\w+)://\S+:(\d+)", self.banner)
        }
        self.port, self.tls_port = ports.get("amqp", 0), ports.get("amqps", 0)
        self.http_port = ports.get("http", 0)
        return self

    def stop(self, signal_number=signal.SIGTERM):
        """Signal the broker, wait for it and return its exit status."""
        self.process.send_signal(signal_number)
        self.process.stdout.close()
        return self.process.wait(timeout=60)

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self, kill=False):
        self.stop(signal.SIGKILL if kill else signal.SIGTERM)
        return self.start()
