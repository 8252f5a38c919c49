"""Whatever takes long on a real clock, on a node in this process with Trio's mock clock."""

import pytest
import trio
import trio.testing
from pika import spec

from amqp_server.persistence.disk import Directory
from amqp_server.runtime.clock import Clock
from amqp_server.server.listeners import open_ports
from amqp_server.server.node import Node
from amqp_server.server.settings import Settings
from support.raw import HEARTBEAT, RawClient, frame


@pytest.fixture
async def node(tmp_path, mock_clock):
    settings = Settings(tmp_path, port=0, http_port=0)
    node = Node(settings, Directory(tmp_path), open_ports(settings), Clock(trio.current_time))
    async with trio.open_nursery() as running:
        running.start_soon(node.run)
        yield node
        mock_clock.autojump_threshold = 0.01
        running.cancel_scope.cancel()


async def let_pass(clock, seconds, step_s=1):
    assert trio.lowlevel.current_clock() is clock
    for _ in range(round(seconds / step_s)):
        await trio.testing.wait_all_tasks_blocked()
        clock.jump(step_s)
    await trio.testing.wait_all_tasks_blocked()


@pytest.fixture
async def client(node):
    client = RawClient(node.ports[0].url)
    await trio.testing.wait_all_tasks_blocked(0.01)
    yield client
    client.close()


call = trio.to_thread.run_sync


async def test_a_client_that_says_nothing_is_dropped_after_ten_seconds(
    node, client, mock_clock, caplog
):
    await let_pass(mock_clock, 9)
    assert caplog.messages == []
    await let_pass(mock_clock, 2)
    assert await call(client.frames_until_hang_up) == []
    port = client.socket.getsockname()[1]
    assert caplog.messages == [
        f"the connection from 127.0.0.1:{port} ended: no handshake within 10 s"
    ]


async def test_a_silent_client_gets_heartbeats_and_is_then_dropped(
    node, client, mock_clock, caplog
):
    await call(client.open, {"heartbeat": 60})
    await let_pass(mock_clock, 120, step_s=5)
    assert len(node.connections()) == 1
    await let_pass(mock_clock, 95, step_s=5)
    frames = await call(client.frames_until_hang_up)
    assert {each.kind for each in frames} == {HEARTBEAT}
    assert len(frames) >= 2
    assert ["missed heartbeats" in line for line in caplog.messages] == [True]


async def test_heartbeats_keep_a_connection_open(node, client, mock_clock):
    await call(client.open, {"heartbeat": 60})
    for _ in range(20):
        client.write(frame(HEARTBEAT, 0, b""))
        await let_pass(mock_clock, 60, step_s=30)
    await call(client.round_trip)


async def test_a_pause_of_the_broker_itself_drops_no_one(node, client, mock_clock):
    await call(client.open, {"heartbeat": 60})
    await let_pass(mock_clock, 3600, step_s=3600)
    await call(client.round_trip)


async def test_a_message_expires_after_a_day_and_its_queue_after_a_week(node, client, mock_clock):
    day_s = 24 * 3600
    arguments = {"x-message-ttl": day_s * 1000, "x-expires": 7 * day_s * 1000}
    await call(client.open)
    await call(
        client.call, spec.Queue.Declare(queue="q", arguments=arguments), spec.Queue.DeclareOk
    )
    client.publish("q")
    await call(client.round_trip)
    queues = node.broker.vhosts["/"].queues
    await let_pass(mock_clock, day_s - 1, step_s=day_s - 1)
    assert queues["q"].figures().ready == 1
    await let_pass(mock_clock, 2)
    assert queues["q"].figures().ready == 0
    await let_pass(mock_clock, 6 * day_s, step_s=day_s)
    assert "q" not in queues
