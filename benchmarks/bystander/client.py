"""The clients that cause the events. They send in bulk, so that a set-up is quick."""

import socket
import struct

import pika
from pika import spec

from support.load import PERSISTENT, LoadClient, message_frames
from support.raw import METHOD, PROTOCOL_HEADER, method_frame
from support.waiting import wait_until

KIB = 1024
SMALL = 16  # bytes of a body
NUMBER = b"########"  # in a message's frames, the place that `filled_in` fills
FOREVER = float("inf")  # the trial keeps the time
_NOTICES = tuple(
    each.INDEX.to_bytes(4) for each in (spec.Connection.Blocked, spec.Connection.Unblocked)
)
_RESET = struct.pack("ii", 1, 0)


def filled_in(frames, numbers):
    head, tail = frames.split(NUMBER)
    return (b"%b%08d%b" % (head, number, tail) for number in numbers)


def messages(key, numbers, size_bytes=SMALL, exchange=""):
    """Persistent messages whose bodies start with those numbers."""
    frames = message_frames(key, NUMBER.ljust(size_bytes), PERSISTENT, exchange)
    return filled_in(frames, numbers)


def number_of(body):
    return int(body[: len(NUMBER)])


def expect(what, found, wanted):
    assert found == wanted, f"{what}: {found!r}, not {wanted!r}"


def until(condition):
    wait_until(condition, FOREVER)


class Client(LoadClient):
    """It waits as long as it takes, also through an alarm."""

    def __init__(self, url):
        super().__init__(url)
        self.socket.settimeout(None)

    def read_frame(self):
        while True:
            found = super().read_frame()
            if not (found and found.kind == METHOD and found.payload.startswith(_NOTICES)):
                return found

    def fill(self, key, count, size_bytes=SMALL, exchange="", first=0):
        self.write_all(messages(key, range(first, first + count), size_bytes, exchange))
        self.sync()

    def hold(self, queue, count):
        """Take that many messages, and settle none."""
        self.consume(queue, consumer_tag="holder")
        for _ in self.bodies(count):
            pass
        self.call(spec.Basic.Cancel("holder"), spec.Basic.CancelOk)

    def purge(self, queue):
        return self.call(spec.Queue.Purge(queue=queue), spec.Queue.PurgeOk).message_count

    def wait_for(self, queue, count):
        until(lambda: self.count(queue) == count)

    def expect_count(self, queue, count):
        expect(f"messages in {queue}", self.count(queue), count)

    def expect_first(self, queue, number):
        expect(f"the first message of {queue}", number_of(self.get(queue)[1].pieces[0]), number)


class Crowd:
    """Many connections with a channel each. Each sends its whole handshake at once."""

    _AT_ONCE = 500  # fewer than the listener's backlog

    def __init__(self, url, heartbeat_s=0):
        self._heartbeat_s = heartbeat_s
        parameters = pika.URLParameters(url)
        self._address = parameters.host, parameters.port
        self._sockets = []

    def join(self, count, logins=(("guest", "guest"),)):
        handshakes = [self._handshake(*login) for login in logins]
        opened = method_frame(spec.Channel.OpenOk())
        for first in range(0, count, self._AT_ONCE):
            known = len(self._sockets)
            for number in range(first, min(count, first + self._AT_ONCE)):
                self._connect().sendall(handshakes[number % len(handshakes)])
            self._read_until(self._sockets[known:], opened)

    def leave(self):
        """Close them all as the protocol asks."""
        self.send(method_frame(spec.Connection.Close(200, "", 0, 0), 0))
        self.expect(method_frame(spec.Connection.CloseOk(), 0))
        self.close()

    def send(self, frames):
        for each in self._sockets:
            each.sendall(frames)

    def expect(self, ending):
        self._read_until(self._sockets, ending)

    def close(self):
        """Reset them all, which leaves no port waiting."""
        while self._sockets:
            self._sockets.pop().close()

    def _connect(self):
        made = socket.socket()
        self._sockets.append(made)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        made.connect(self._address)
        return made

    def _handshake(self, user, password):
        methods = [
            spec.Connection.StartOk({}, "PLAIN", f"\0{user}\0{password}", "en_US"),
            spec.Connection.TuneOk(2047, 131072, self._heartbeat_s),
            spec.Connection.Open("/"),
        ]
        frames = [method_frame(method, 0) for method in methods]
        return b"".join([PROTOCOL_HEADER, *frames, method_frame(spec.Channel.Open())])

    @staticmethod
    def _read_until(sockets, last_frame):
        for each in sockets:
            reply = b""
            while last_frame not in reply:
                received = each.recv(4096)
                assert received, f"the broker hung up after {reply[-200:]!r}"
                reply += received
