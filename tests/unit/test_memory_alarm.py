"""The memory alarm, with a heap whose size the test sets."""

from types import SimpleNamespace

from storage.simulation.disk import SimulatedDisk
from storage.simulation.node import recover

from amqp_server.runtime.future import resolved
from amqp_server.server.resources import memory

MB = 1_000_000


def test_input_that_another_alarm_still_holds_back_does_not_raise_this_one_again(monkeypatch):
    broker = recover(SimulatedDisk(), 0)
    heap = SimpleNamespace(used_bytes=120 * MB, trimmed_bytes=120 * MB, trim=resolved)
    heap.measure, heap.is_due = lambda: None, lambda: True
    blocked = SimpleNamespace(flow=SimpleNamespace(held_bytes=30 * MB))
    monkeypatch.setattr(memory, "hoarded_bytes", lambda _: 0)
    watch = memory.Memory(broker, heap, 100 * MB, lambda: [blocked])
    broker.alarms.set("memory on another node", "low on memory")
    assert not watch.is_short()
    heap.is_due = lambda: False
    assert not watch.is_short()
    broker.alarms.set("memory on another node", None)
    assert [watch.is_short(), watch.is_short()] == [False, True]
