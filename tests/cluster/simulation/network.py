"""Sockets between machines, whose bytes arrive only when they are told to."""

import socket
from collections import deque

import msgpack


class SimulatedSocket(socket.socket):
    """It is a real socket only so that a poller takes it. That one is never connected or ready."""

    def __init__(self, machine, other_machine):
        super().__init__(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.machine, self.other_machine = machine, other_machine
        self.other_end = None
        self.inbox = deque()  # what the other end sent in each of its turns
        self.is_ended = False  # nothing follows what is in the inbox
        machine.sockets.append(self)

    def getpeername(self):
        return self.other_machine.name, 0

    def setsockopt(self, *_):
        pass

    def sendmsg(self, parts):
        data = b"".join(parts)
        if not self.other_end.is_ended:
            self.other_end.inbox.append(data)
        return len(data)

    def recv(self, _size_bytes):
        return self.inbox.popleft() if self.inbox else b""

    def close(self):
        self.other_end.is_ended = True
        self.machine.sockets.remove(self)
        super().close()

    def snap(self, random=None):
        """Each end learns of it in its own time. With `random`, some of what was sent arrives."""
        for end in self, self.other_end:
            end.is_ended = True
            for _ in range(random.randint(0, len(end.inbox)) if random else len(end.inbox)):
                end.inbox.pop()

    def messages(self):
        """Those that are on their way to this end."""
        unpacker = msgpack.Unpacker()
        unpacker.feed(b"".join(self.inbox))
        batches = [each for each in unpacker if isinstance(each, list)]
        return [message for batch in batches for message in batch if isinstance(message, list)]


def connect(one, other):
    ends = SimulatedSocket(one, other), SimulatedSocket(other, one)
    ends[0].other_end, ends[1].other_end = ends[1], ends[0]
    return ends
