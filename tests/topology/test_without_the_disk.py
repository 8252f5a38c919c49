"""While the disk hangs, only changes that store something, or rely on that, wait for it."""

import select
from contextlib import ExitStack, closing

import pytest
from pika import spec

from support.api import Api
from support.raw import RawClient
from support.waiting import wait_until


@pytest.fixture
def broker(broker_on_faulty_disk):
    return broker_on_faulty_disk


@pytest.fixture
def connect(broker):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(RawClient(broker.url))).open()


def hang_in(broker, client, method):
    broker.disk.set(hang=True)
    client.send(method)
    wait_until(lambda: broker.disk.hung_calls)


def test_transient_things_come_and_go_beside_a_durable_declare_that_hangs(broker, connect):
    durable, client = connect(), connect()
    client.call(spec.Queue.Declare(queue="old", durable=True), spec.Queue.DeclareOk)
    hang_in(broker, durable, spec.Queue.Declare(queue="new", durable=True))
    client.call(spec.Queue.Declare(queue="old", durable=True), spec.Queue.DeclareOk)
    client.call(spec.Exchange.Declare(exchange="x"), spec.Exchange.DeclareOk)
    client.call(spec.Queue.Declare(queue="q"), spec.Queue.DeclareOk)
    client.call(spec.Queue.Bind(0, "q", "amq.topic", "k"), spec.Queue.BindOk)
    client.call(spec.Queue.Bind(0, "old", "x", "k"), spec.Queue.BindOk)
    client.call(spec.Basic.Consume(queue="q", consumer_tag="c"), spec.Basic.ConsumeOk)
    client.call(spec.Basic.Cancel("c"), spec.Basic.CancelOk)
    client.call(spec.Queue.Unbind(0, "q", "amq.topic", "k"), spec.Queue.UnbindOk)
    client.call(spec.Queue.Delete(queue="q"), spec.Queue.DeleteOk)
    client.call(spec.Exchange.Delete(exchange="x"), spec.Exchange.DeleteOk)
    with closing(Api(broker.http_url)) as api:
        api.put("queues", "/", "q", durable=False)
        api.post("bindings", "/", "e", "amq.topic", "q", "q", routing_key="k")
        api.delete("queues", "/", "q")
    broker.disk.mend()
    durable.expect(spec.Queue.DeclareOk)


@pytest.mark.parametrize(
    ("first", "second", "reply"),
    [
        (spec.Queue.Declare(0, "new", durable=True), spec.Queue.Declare(0, "new", True), None),
        (spec.Queue.Delete(0, "old"), spec.Queue.Delete(0, "old"), spec.Queue.DeleteOk),
        (spec.Queue.Delete(0, "old"), spec.Queue.Declare(0, "old"), None),
        (*[spec.Queue.Bind(0, "old", "amq.topic", "k")] * 2, spec.Queue.BindOk),
    ],
)
def test_a_change_that_relies_on_an_unsynced_one_waits(broker, connect, first, second, reply):
    one, other, witness = connect(), connect(), connect()
    one.call(spec.Queue.Declare(queue="old", durable=True), spec.Queue.DeclareOk)
    hang_in(broker, one, first)
    other.send(second)
    witness.round_trip()
    witness.round_trip()
    assert select.select([other.socket], [], [], 0)[0] == []
    broker.disk.mend()
    other.expect(reply or spec.Queue.DeclareOk)
