"""A TCP balancer in front of etcd, which can lose requests, fall silent or answer by itself."""

import base64
import itertools
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

COMMIT = base64.b64encode(b"/amqp-server/default/definitions/")


class Relay:
    """Each new connection goes to the next of the members, whose URLs have commas between.

    While `answer` is set, every request gets that in place of etcd's; b"" is silence. With
    `is_hungry`, the next change to definitions is swallowed.
    """

    def __init__(self, urls):
        self.is_hungry, self.has_swallowed = False, threading.Event()
        self.answer, self.requests = None, 0
        self._watches, self._silenced = set(), set()
        self._ports = itertools.cycle([urlsplit(url).port for url in urls.split(",")])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def silence_watches(self):
        """The connections that now carry a watch stay open, and pass nothing on ever again."""
        assert self._watches - self._silenced, "there is no watch to silence"
        self._silenced |= self._watches

    def _accept(self):
        with suppress(OSError):
            while True:
                node = self._listener.accept()[0]
                etcd = socket.create_connection(("127.0.0.1", next(self._ports)))
                for ends in (node, etcd), (etcd, node):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target):
        with suppress(OSError), source:
            while data := source.recv(1 << 20):
                self.requests += data.startswith(b"POST")
                if data.startswith(b"POST /v3/watch"):
                    self._watches.update((source, target))
                if source in self._silenced:
                    continue
                if self.answer is not None:
                    source.sendall(self.answer if data.startswith(b"POST") else b"")
                elif self.is_hungry and COMMIT in data and b"request_put" in data:
                    self.is_hungry = False
                    self.has_swallowed.set()
                else:
                    target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        with suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
