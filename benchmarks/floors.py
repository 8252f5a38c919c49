"""Time what any server on this machine must spend, with a program that does nothing else.

A broker can't do better than these, so they say how much is left to gain. Linux only.
"""

import os
import select
import socket
import statistics
import tempfile
import time
from functools import partial

ROUNDS = 5
REPEATS = 2000
THINKING_S = 0.0001  # between a client's requests, about as with pika
MESSAGE = b"." * 300


def _ask(address, waits):
    with socket.create_connection(address) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for _ in range(REPEATS):
            client.sendall(MESSAGE)
            if waits:
                client.recv(len(MESSAGE))
            until_s = time.perf_counter() + THINKING_S
            while time.perf_counter() < until_s:
                pass


def serve(answers):
    with socket.create_server(("127.0.0.1", 0)) as listener, select.epoll() as poller:
        if not (child := os.fork()):
            _ask(listener.getsockname(), answers)
            os._exit(0)
        with listener.accept()[0] as link:
            poller.register(link, select.EPOLLIN)
            while poller.poll() and (data := link.recv(4096)):
                if answers:
                    link.send(data)
    os.waitpid(child, 0)
    return REPEATS


def sync(size_bytes, count, appends):
    with tempfile.TemporaryFile(buffering=0) as file:
        if not appends:
            file.write(bytes(size_bytes * count))
        data = os.urandom(size_bytes)
        for number in range(count):
            os.pwrite(file.fileno(), data, number * size_bytes)
            os.fdatasync(file.fileno())
    return count


FLOORS = {
    "Being woken for a message": partial(serve, answers=False),
    "Being woken for a request, and answering": partial(serve, answers=True),
    "Writing and syncing a message": partial(sync, len(MESSAGE), REPEATS, appends=False),
    "Appending and syncing 4 MiB": partial(sync, 4 << 20, 64, appends=True),
}


def time_us(action):
    cpu_s, started_s = time.process_time(), time.perf_counter()
    count = action()
    spent_s = time.process_time() - cpu_s, time.perf_counter() - started_s
    return [each * 1e6 / count for each in spent_s]


print("| Each time | CPU, µs | Elapsed, µs |", "|---|--:|--:|", sep="\n")
for name, action in FLOORS.items():
    cpu, elapsed = map(
        statistics.median, zip(*(time_us(action) for _ in range(ROUNDS)), strict=True)
    )
    print(f"| {name} | {cpu:,.0f} | {f'{elapsed:,.0f}' if action.func is sync else ''} |")
