"""Run a node and its HTTP API in this process, from the banner to a signal."""

import logging
import os
import signal
import sys
from contextlib import suppress
from functools import partial

import trio

from amqp_server import __version__
from amqp_server.management.api.listeners import HttpListeners, running
from amqp_server.management.text import printable
from amqp_server.persistence.disk import Directory
from amqp_server.persistence.errors import DamagedData, StorageError
from amqp_server.runtime.clock import Clock
from amqp_server.server.listeners import Port, open_ports
from amqp_server.server.node import IS_COMPILED, Node
from amqp_server.server.resources.collector import Collector
from amqp_server.server.settings import Settings, StartupError

log = logging.getLogger(__name__)

_FIRST_SYNC_S = 2  # a limit, because a full disk never syncs and consumers must still be served


def run_server(settings: Settings) -> None:
    """Run the broker until SIGINT or SIGTERM. Raises `StartupError` if it can't start."""
    ports = open_ports(settings)
    try:
        node = _make_node(settings, ports)
    except (StorageError, OSError) as error:
        cause = getattr(error, "strerror", error)
        if isinstance(error, DamagedData):
            cause = f"{cause}; see `amqp-server data repair`"
        raise StartupError(f"cannot use the data directory {settings.data_dir}: {cause}") from None
    if settings.etcd is None:
        node.now(partial(_import_definitions, node))
    errors: list[BaseException] = []
    try:
        trio.run(_serve, node, instruments=[Collector()])
    except* StartupError as group:
        errors.append(_first(group))
    if errors:
        raise errors[0]
    _discard_unwritable_output()


def _discard_unwritable_output() -> None:
    """Drop output for a terminal that has closed. Otherwise Python would exit with status 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _first(group: BaseException) -> BaseException:
    return _first(group.exceptions[0]) if isinstance(group, BaseExceptionGroup) else group


def _make_node(settings: Settings, ports: list[Port]) -> Node:
    if settings.etcd is None:
        if settings.node_name is not None:
            raise StartupError("--node-name is for a node of a cluster, which needs --etcd too")
        return Node(settings, Directory(settings.data_dir), ports, Clock())
    from amqp_server.cluster.node import ClusterNode  # a single node has no use for these
    from amqp_server.cluster.options import read_options

    options = read_options(settings)
    return ClusterNode(settings, Directory(settings.data_dir), ports, Clock(), options)


def _import_definitions(node: Node) -> None:
    if node.settings.definitions is not None:
        # Imported here because most starts have no use for it.
        from amqp_server.management.definitions.startup_file import plan_file

        plan_file(node.broker, node.settings.definitions).apply()


async def _import_into_cluster(node: Node) -> None:
    from amqp_server.cluster.admission import patiently

    await patiently(lambda: node.change(partial(_import_definitions, node)))


def _banner(node: Node) -> str:
    build = "compiled" if IS_COMPILED else "not compiled, so much slower"
    lines = [f"amqp-server {__version__} ({build})"]
    lines += [f"  {port.scheme.upper():6}{port.url}" for port in node.ports]
    lines += [f"  Data  {printable(str(node.settings.data_dir))}", "Ready. Ctrl-C stops it."]
    return "\n".join(lines)


async def _open(node: Node) -> None:
    """Serve HTTP once the node is ready, or sooner if an operator must rebuild etcd's keys."""
    async with trio.open_nursery() as nursery:
        starting = trio.CancelScope()
        nursery.start_soon(_finish_starting, node, starting)
        with starting:
            await node.awaits_operator()
        await HttpListeners(node).run()


async def _finish_starting(node: Node, starting: trio.CancelScope) -> None:
    await node.ready()
    if node.settings.etcd and node.settings.definitions:  # this needs the cluster's definitions
        await _import_into_cluster(node)
    with trio.move_on_after(_FIRST_SYNC_S):  # have the first user on disk before the banner
        await node.act(lambda: None)
    with suppress(OSError):  # the terminal may have gone, which is no reason to stop serving
        print(_banner(node), flush=True)
    starting.cancel()


async def _serve(node: Node) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with running(node, partial(_open, node)):
            while await anext(signals) == signal.SIGHUP:
                log.info("got SIGHUP, and carrying on; SIGTERM stops the broker")
        with trio.move_on_after(0.001):  # Trio would raise again any that came while stopping
            async for _ in signals:
                pass
    log.info("stopped")
