"""A test broker's process. Its standard input is the channel of `amqp_server.testing.process`.

A reset replaces the whole node and empties its directory, so no kind of state can be forgotten.
The working directory is the broker's own, and goes when its owner does.
"""

import contextlib
import gc
import os
import shutil
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import trio

from amqp_server.management.api.listeners import HttpListeners, running
from amqp_server.management.cli.serve import set_up_logging
from amqp_server.management.test_controls.controls import Controls
from amqp_server.management.test_controls.disk import UnsyncedDirectory
from amqp_server.management.test_controls.time_travel import MovableTime
from amqp_server.server.listeners import open_ports
from amqp_server.server.node import Node
from amqp_server.server.settings import Settings
from amqp_server.wire.errors import AmqpError

_WATCH_S = 0.1


def _vanish() -> NoReturn:
    shutil.rmtree(Path.cwd(), ignore_errors=True)
    os._exit(0)


def _watch_owner(pid: int) -> None:
    """Exit when the parent process does.

    Waiting for the pipe to close isn't enough, since a fork of the parent may hold it open.
    """
    while os.getppid() == pid:
        time.sleep(_WATCH_S)
    _vanish()


class ControlPipe:
    def __init__(self) -> None:
        self._connection: Connection[Any, Any] = Connection(0)

    async def receive(self) -> Any:
        await trio.lowlevel.wait_readable(self._connection)
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            _vanish()

    def answer(self, result: object = None, complaint: str | None = None) -> None:
        with contextlib.suppress(OSError):  # the next receive finds that the owner has gone
            self._connection.send((complaint, result))


async def _obey(channel: ControlPipe, controls: Controls) -> str:
    """Carry out requests until one ends the node, and return that one."""
    while True:
        name, *arguments = await channel.receive()
        if name == "reset":
            await controls.abandon()
            return "reset"
        await controls.catch_up()
        if name == "shut_down":
            return "shut_down"
        try:
            result = await getattr(controls, name)(*arguments)
        except AmqpError as error:
            channel.answer(complaint=str(error))
        else:
            await controls.catch_up()
            channel.answer(result)


async def _run_node(channel: ControlPipe, settings: Settings, skipped_ms: int) -> str:
    movable = MovableTime(skipped_ms)
    settings.data_dir.mkdir(exist_ok=True)
    disk, ports = UnsyncedDirectory(settings.data_dir), open_ports(settings)
    node = Node(settings, disk, ports, movable.clock)
    async with running(node, HttpListeners(node).run):
        channel.answer()
        ending = await _obey(channel, Controls(node, movable))
    for port in ports:
        port.socket.close()
    disk.close()
    return ending


async def _main() -> None:
    channel = ControlPipe()
    owner, port, http_port, skipped_ms = await channel.receive()
    threading.Thread(target=_watch_owner, args=[owner], daemon=True).start()
    settings = Settings(
        Path.cwd() / "data",
        port=port,
        http_port=http_port,
        disk_free_limit=0,
        keeps_disk_reserve=False,
    )
    while await _run_node(channel, settings, skipped_ms) == "reset":
        shutil.rmtree(settings.data_dir)
        skipped_ms = 0
        gc.collect()  # the old node
        gc.freeze()  # what has been imported since, so that the next collection is quick
    channel.answer()


def main() -> None:
    set_up_logging("info")
    gc.freeze()  # Python's own collections go on, because a reset must free a whole node
    trio.run(_main)
