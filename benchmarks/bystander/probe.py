"""The bystander: a process that publishes to and gets from a transient queue of its own.

It has a process to itself, sends ready-made bytes and has no garbage collector, so that the waits
that it measures are the broker's and the machine's.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from array import array
from pathlib import Path

from harness.processes import process_cpu_s
from pika import spec

from support.load import LoadClient, message_frames
from support.raw import BODY, frame, method_frame

QUEUE = "bystander"
_PAUSE_S = 0.001
_BODY = b"still there?"
_REQUEST = message_frames(QUEUE, _BODY) + method_frame(spec.Basic.Get(queue=QUEUE, no_ack=True))
_END_OF_REPLY = frame(BODY, 1, _BODY)


class Bystander:
    """Starts the process, which then stands ready until `watch`."""

    def __init__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).resolve().parents[1],
        )

    def watch(self, url, broker_pid):
        print(url, broker_pid, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline(), "the bystander could not connect"

    def finish(self):
        """Its figures, by their names in a `Result`. A wait that is still under way counts."""
        self._process.terminate()
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.kill()
        self._process.communicate()


def _round_trip(connection):
    connection.sendall(_REQUEST)
    reply = b""
    while _END_OF_REPLY not in reply:
        if not (received := connection.recv(4096)):
            raise ConnectionError("the broker hung up")
        reply += received


def _watch(url, broker_pid):
    client = LoadClient(url)
    client.declare(QUEUE, durable=False)
    client.socket.settimeout(None)
    waits_s, busy_s, error = array("d"), 0, ""
    gc.disable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        os.write(sys.stdout.fileno(), b"watching\n")
        while True:
            cpu_s, started = process_cpu_s(broker_pid), time.perf_counter()
            try:
                _round_trip(client.socket)
            finally:
                waits_s.append(time.perf_counter() - started)
                busy_s = max(busy_s, min(waits_s[-1], process_cpu_s(broker_pid) - cpu_s))
            time.sleep(_PAUSE_S)
    except KeyboardInterrupt:
        pass
    except OSError as failure:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        error = str(failure)
    ordered = sorted(waits_s) or [0]
    return {
        "longest_ms": ordered[-1] * 1000,
        "p99_ms": ordered[len(ordered) * 99 // 100] * 1000,
        "busy_ms": busy_s * 1000,
        "round_trips": len(waits_s),
        "bystander_error": error,
    }


if __name__ == "__main__":
    broker_url, pid = input().split()
    print(json.dumps(_watch(broker_url, int(pid))), flush=True)
