"""Replace what the shipped tasks take straight from the machine, so that a seed decides it all.

None of these names is looked up in a compiled module, so the patches hold in either build.
"""

from contextlib import ExitStack, contextmanager
from random import Random
from unittest.mock import patch

import trio
from cluster.simulation.node import SimulatedCluster


def _raise(error):
    raise error


async def _without_thread(function, *arguments):
    await trio.lowlevel.checkpoint()
    return function(*arguments)


@contextmanager
def simulated_edges(seed, refuses):
    """`refuses` says whether a member's port refuses connections."""
    replacements = {
        "random._urandom": Random(f"secrets {seed}").randbytes,  # which `secrets` draws on
        "trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING": True,
        "trio._core._run._r": Random(f"tasks {seed}"),
        "trio.to_thread.run_sync": _without_thread,
        "httpx.AsyncClient": lambda verify, **_: verify,  # a node's `EtcdConnection` comes as that
        "amqp_server.runtime.halt.halt": _raise,
        "amqp_server.cluster.node.Cluster": SimulatedCluster,
        "amqp_server.cluster.node.check_before_writing": lambda *_: None,  # it calls trio.run
        "amqp_server.cluster.membership.failure_detector.refuses_connections": refuses,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        yield
