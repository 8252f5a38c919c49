"""What became of a publish, and when that may be told to the publisher."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.catalog import Catalog
from amqp_server.runtime.future import Future, all_of
from amqp_server.runtime.scheduler import Job

# The outcomes of a publish. Those from several queues combine with `|`.
ACCEPTED: Final = 0
STORED: Final = 1  # accepted, and safe once the batch that is forming is synced
REFUSED: Final = 2
FAILED: Final = 4  # its queue couldn't be reached, and may or may not have it


class Receipt:
    """The outcome on this node. Where other nodes have a say, `pending` gives theirs."""

    def __init__(self, outcome: int, pending: Future | None) -> None:
        self.outcome = outcome
        self.pending = pending

    def is_accepted_here(self) -> bool:
        """Whether every queue has taken the message, in the batch that is forming."""
        return self.pending is None and not self.outcome & (REFUSED | FAILED)


# Those that wait for no other node, by outcome. So a publish seldom needs a new one.
FINAL: Final = [Receipt(outcome, None) for outcome in range(2 * FAILED)]
NOT_SENT: Final = Receipt(FAILED, None)  # no queue has it


def combined(receipts: list[Receipt]) -> Receipt:
    outcome = ACCEPTED
    pending: list[Future] = []
    for receipt in receipts:
        outcome |= receipt.outcome
        if receipt.pending is not None:
            pending.append(receipt.pending)
    if not pending:
        return FINAL[outcome]
    return Receipt(outcome, pending[0] if len(pending) == 1 else all_of(pending))


def when_safe(receipt: Receipt, catalog: Catalog) -> Future:
    """The final outcome of what was just published, once it is as safe as it will be."""
    synced = catalog.all_synced(receipt.outcome)
    return synced if receipt.pending is None else all_of([synced, receipt.pending])


class _Burst:
    """Publishes that become final together."""

    def __init__(self, position: int, future: Future | None, verdict: int) -> None:
        self.position = position
        self.future = future
        self.verdict = verdict
        self.count = 0
        self.size_bytes = 0


class Receipts(Job):
    """Reports the outcomes of a series of publishes in order, each once it is final."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__()
        self._scheduler = catalog.scheduler
        self._journal = catalog.store.journal
        self._bursts: list[_Burst] = []

    def report(self, verdict: int, count: int, size_bytes: int) -> None:
        """The next `count` publishes are safe if `verdict` is 0, else `REFUSED` or `FAILED`."""
        raise NotImplementedError

    def unreported(self) -> int:
        return sum([burst.count for burst in self._bursts])

    def awaited(self) -> list[Future]:
        return [burst.future for burst in self._bursts if burst.future is not None]

    def add(self, receipt: Receipt, size_bytes: int) -> None:
        outcome, future = receipt.outcome, receipt.pending
        position = self._journal.records.number if outcome & STORED else 0
        verdict = outcome & (REFUSED | FAILED)
        last = self._bursts[-1] if self._bursts else None
        if (
            last is None
            or last.position < position
            or last.future is not future
            or last.verdict != verdict
        ):
            last = _Burst(position, future, verdict)
            self._bursts.append(last)
            self._scheduler.after_sync(position, self)
            if future is not None:
                future.when_ready(self._schedule)
        last.count += 1
        last.size_bytes += size_bytes

    def on_sync_overdue(self) -> None:
        for burst in self._bursts:
            if burst.position > self._journal.synced:
                burst.verdict |= FAILED
        self._schedule()

    def _schedule(self) -> None:
        self._scheduler.soon(self)

    def run(self) -> None:
        done = verdict = count = size_bytes = 0
        for burst in self._bursts:
            future, final = burst.future, burst.verdict
            if future is not None:
                if not future.is_ready:
                    break
                outcome: int = future.value
                final |= outcome & (REFUSED | FAILED)
            if burst.position > self._journal.synced and not final & FAILED:
                break
            if count and final != verdict:
                self.report(verdict, count, size_bytes)
                count = size_bytes = 0
            verdict = final
            count += burst.count
            size_bytes += burst.size_bytes
            done += 1
        if done:
            self._bursts = self._bursts[done:]
            self.report(verdict, count, size_bytes)

    def stop(self) -> int:
        """Report what is final by now and nothing after that, and return the size of the rest."""
        self.run()
        bursts, self._bursts = self._bursts, []
        return sum([burst.size_bytes for burst in bursts])
