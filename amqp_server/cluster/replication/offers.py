"""Give a queue's leader the messages of this node's copy that it has never seen.

They may have been confirmed: the leader's directory may have been put back, or its copy promoted.
If they weren't, they come once more than they need to, flagged as redelivered.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Final

from amqp_server.cluster.links.messages import OFFER
from amqp_server.cluster.links.peers import Peer
from amqp_server.cluster.replication.replication import NO_MORE, Chunk
from amqp_server.runtime.future import Future
from amqp_server.runtime.scheduler import Scheduler, Timer

_RETRY_MS: Final = 1000
_READ_MS: Final = 10  # until it looks whether the disk has delivered


class Offer:
    """One chunk is under way at a time, and is sent until the leader has it safe."""

    def __init__(
        self,
        scheduler: Scheduler,
        leader: Peer,
        queue_id: str,
        chunks: Iterator[Chunk | None],
        on_done: Callable[[], None],
    ) -> None:
        self._leader = leader
        self._queue_id = queue_id
        self._chunks = chunks
        self._on_done = on_done
        self._chunk: Chunk | None = None
        self._is_stopped = False
        self._timer = Timer(scheduler, self.send_next, real_time=True)

    def send_next(self) -> None:
        chunk = self._chunk = self._chunk or next(self._chunks, NO_MORE)
        if chunk is None:
            self._timer.set_after(_READ_MS)
        elif chunk == NO_MORE:
            self._on_done()
        else:
            call = self._leader.call([OFFER, self._queue_id], [chunk[0]], chunk[1])
            call.when_ready(partial(self._on_answer, call))

    def _on_answer(self, call: Future) -> None:
        if self._is_stopped:
            return
        is_safe = call.error is None and not call.value
        if is_safe:
            self._chunk = None
        self._timer.set_after(0 if is_safe else _RETRY_MS)

    def stop(self) -> None:
        self._is_stopped = True
        self._timer.cancel()
