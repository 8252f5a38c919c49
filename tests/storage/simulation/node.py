"""The real broker, turn and storage drivers, with threads that move only when they are told to."""

import itertools
import threading
from functools import partial
from operator import itemgetter

from amqp_server.broker.auth.logins import Logins
from amqp_server.broker.restore import restore_broker
from amqp_server.frontends.amqp091.connection import Connection
from amqp_server.frontends.client_info import ClientInfo
from amqp_server.persistence.recovery import open_store
from amqp_server.runtime.loop import Loop
from amqp_server.runtime.worker import Worker
from amqp_server.server.storage.storage import Storage

# So small that a few dozen messages page, fill files and need compacting.
BUDGET_BYTES = 12_000
PAGE_FILE_BYTES = 16_000
_STEP_S = 0.0002


class _Killed(BaseException):
    pass


class _Task(threading.Thread):
    """It and its creator take turns: only one of the two runs at a time."""

    def __init__(self, work):
        super().__init__(daemon=True)
        self.is_done = self._is_killed = False
        self._work, self._error = work, None
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def run(self):
        try:
            self._wait()
            self._work()
        except _Killed:
            pass
        except Exception as error:
            self._error = error
        self.is_done = True
        self._has_paused.release()

    def _wait(self):
        self._may_run.acquire()
        if self._is_killed:
            raise _Killed

    def pause(self):
        self._has_paused.release()
        self._wait()

    def advance(self, kill=False):
        self._is_killed = kill
        self._may_run.release()
        self._has_paused.acquire()
        if self._error:
            raise self._error


def pause_if_in_worker():
    if isinstance(task := threading.current_thread(), _Task):
        task.pause()


class SteppedWorker(Worker):
    """Each `step` lets a task go on to its next use of the disk."""

    def __init__(self, name, mailbox, max_threads):
        super().__init__(name, mailbox)
        self._at_a_time = max_threads
        self._pending = []

    def start(self, task, done):
        self._pending.append(_Task(lambda: self.report(done, task())))

    def is_busy(self):
        return any(not task.is_done for task in self._pending)

    def step(self, kill=False, choose=itemgetter(0)):
        self._pending = [task for task in self._pending if not task.is_done]
        if self._pending:
            choose(self._pending[: self._at_a_time]).advance(kill)

    def stop(self, kill=False):
        while self._pending:
            self.step(kill)


def count_steps(chores):
    """Time long work by how often it asks, so that a seed decides where it is interrupted."""
    chores.now_s = partial(next, itertools.count(1, _STEP_S))
    chores.longest_slice_s = 8 * _STEP_S
    chores.ordinary_us = 4


def recover(disk, now_ms):
    broker = restore_broker(open_store(disk, BUDGET_BYTES, PAGE_FILE_BYTES), now_ms)
    count_steps(broker.scheduler.chores)
    return broker


class SimulatedNode:
    """One run of the broker, with one connection."""

    def __init__(self, disk, clock, storage_class=Storage):
        self.broker = recover(disk, clock.now_ms())
        self.loop = Loop(self.broker.scheduler, clock)
        self.workers = {}
        self.storage = storage_class(self.broker.store, self.loop, self._make_worker)
        self.loop.before_sending = self.storage.step
        self.broker.store.pager.reads.budget_bytes = BUDGET_BYTES
        logins = Logins(self.broker.users, lambda check, done: done(check()))
        peer = ClientInfo("127.0.0.1", 40000, "127.0.0.1", 5672)
        self.connection = Connection(self.broker, logins, peer, 0, lambda: None)

    def _make_worker(self, name, mailbox, max_threads):
        self.workers[name] = SteppedWorker(name, mailbox, max_threads)
        return self.workers[name]

    def turn(self, received):
        """Run one turn with these bytes from the client, and return the bytes for the client."""
        if received:
            self.loop.mailbox.post(partial(self.connection.receive, received))
        self.loop.turn(0.0)
        output, sent = self.connection.output, b""
        while output.size_bytes:
            part = b"".join(output.peek())
            output.consume(len(part))
            self.connection.sent(len(part))
            sent += part
        return sent

    def resume_paging(self):
        """After a failed write, as a server does when it next looks at the disk."""
        self.broker.store.pager.write_error = None

    def kill(self):
        for worker in self.workers.values():
            worker.stop(kill=True)
        self.loop.close()

    def settle(self):
        """Run turns and threads until nothing is left to do at this time."""
        self.turn(b"")
        while self.loop.has_work() or not self.storage.is_settled() or self._is_reading():
            self.broker.store.journal.hurry(self.broker.store.journal.position())
            for worker in self.workers.values():
                worker.step()
            self.turn(b"")

    def _is_reading(self):
        return self.workers["reads"].unfinished > 0

    def stop(self):
        self.broker.is_stopping = True
        self.connection.abort("stopping")
        self.settle()
        self.storage.close()
        self.loop.close()
