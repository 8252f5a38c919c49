"""Queues."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from starlette.responses import Response

from amqp_server.broker import topology
from amqp_server.broker.queues.deletion import check_and_delete
from amqp_server.broker.queues.queue import Queue
from amqp_server.frontends.consumer import ClientConsumer
from amqp_server.management.api.call import Call, Routes, stored
from amqp_server.management.api.errors import bad_request
from amqp_server.management.api.leaders import find_leader, is_led_here, leader_of
from amqp_server.management.api.pacing import by_name, for_each, those
from amqp_server.management.api.peers import ask_each, gather, shared
from amqp_server.management.api.responses import keeping, listing, paced
from amqp_server.management.api.views import consumer_view, consumers_of, queue_view
from amqp_server.management.definitions.fields import Json
from amqp_server.management.definitions.parse import read_queue

routes = Routes()


async def visible_queues(call: Call) -> list[Queue]:
    queues: list[Queue] = []
    for vhost in call.vhosts():
        queues += await by_name(vhost.queues)
    return queues


class QueueRows:
    """Describes queues. In a cluster, each row is made by the node that leads its queue."""

    def __init__(self, task_name: str, describe: Callable[[Call, Queue], Json]) -> None:
        self._describe = describe
        self._task = shared(task_name)(self._led_here)

    async def one(self, call: Call, queue: Queue) -> Json:
        far = await self._from_leaders(call, [queue], [])
        return far.get(queue) or self._describe(call, queue)

    async def listing(self, call: Call, queues: Iterable[Queue]) -> Response:
        view, elsewhere = partial(self._describe, call), partial(self._from_leaders, call)
        return await listing(call, queues, view, elsewhere=elsewhere)

    async def _from_leaders(
        self, call: Call, queues: list[Queue], columns: list[str]
    ) -> dict[Queue, Json]:
        """The rows of those queues that other nodes lead."""
        by_leader: dict[Any, list[Queue]] = {}

        def assign(queue: Queue) -> None:
            if peer := leader_of(call, queue):
                by_leader.setdefault(peer, []).append(queue)

        await for_each(queues if call.cluster else (), assign)
        questions = {
            peer: [[[queue.vhost_name, queue.name] for queue in led], columns]
            for peer, led in by_leader.items()
        }
        return {
            queue: row
            for peer, rows in (await ask_each(call, self._task, questions)).items()
            for queue, row in zip(by_leader[peer], rows, strict=True)
            if row is not None
        }

    async def _led_here(self, call: Call, question: list[Any]) -> list[Json | None]:
        """The leader's side: each named queue's row, or None if it isn't led here."""
        names, cut = question[0], keeping(question[1])

        def row(name: list[str]) -> Json | None:
            vhost = call.broker.vhosts.get(name[0])
            queue = None if vhost is None else vhost.queues.get(name[1])
            return cut(self._describe(call, queue)) if queue and is_led_here(queue) else None

        return await paced(names, row)


_rows = QueueRows("queues rows", lambda call, queue: queue_view(call.rates, queue))


def _elects_here(queue: Queue) -> bool:
    return queue.settings.single_active_consumer and is_led_here(queue)


async def consumers_here(call: Call) -> list[ClientConsumer]:
    """This node's, of the queue in the path or else of every visible queue."""
    queues = await _consumed(call)
    return await paced((each for queue in queues for each in consumers_of(queue)), lambda it: it)


async def _consumed(call: Call) -> list[Queue]:
    queues = [call.queue()] if "queue" in call.path else await visible_queues(call)
    return await those(queues, lambda queue: queue.consumers.all)


@shared("queues consumer_rows")
async def _consumer_rows(call: Call, _: None) -> tuple[list[Json], list[list[str]]]:
    """This node's consumers, and for queues led here, each single active consumer's tag."""
    rows = await paced(await consumers_here(call), partial(consumer_view, call.rates))
    return rows, [
        [queue.vhost_name, queue.name, consumer.tag]
        for queue in await those(await _consumed(call), _elects_here)
        for consumer in queue.consumers.all
        if consumer.is_active
    ]


async def consumer_rows(call: Call) -> list[Json]:
    """The consumers on all nodes, of the queue in the path or else of every visible queue."""
    parts = await gather(call, _consumer_rows)
    rows = [row for part in parts for row in part[0]]
    chosen = {tuple(each) for part in parts for each in part[1]}

    def note_election(row: Json) -> None:
        if row["activity_status"] != "up":
            queue = row["queue"]
            row["active"] = (queue["vhost"], queue["name"], row["consumer_tag"]) in chosen
            row["activity_status"] = "single_active" if row["active"] else "waiting"

    await for_each(rows if len(parts) > 1 else (), note_election)
    return rows


@routes.get("queues", "queues/detailed", "queues/{vhost}")
async def list_queues(call: Call) -> Response:
    return await _rows.listing(call, await visible_queues(call))


@routes.get("queues/{vhost}/{queue}")
async def get_queue(call: Call) -> Json:
    view = await _rows.one(call, call.queue())
    return view | {"consumer_details": await consumer_rows(call)}


@routes.put("queues/{vhost}/{queue}")
def put_queue(call: Call) -> Response:
    session, item = call.session(), call.body(name=topology.clean_name(call.path["queue"]))
    if item.flag("exclusive"):
        raise bad_request("an exclusive queue needs an AMQP connection to belong to")
    existed = item.name() in session.vhost.queues
    durable, auto_delete, arguments = read_queue(item, durable_by_default=False)
    topology.declare_queue(session, item.name(), durable, False, auto_delete, arguments)
    return stored(existed)


def _conditions(call: Call) -> tuple[bool, bool]:
    return call.query.flag("if-unused"), call.query.flag("if-empty")


async def _find_checker(call: Call) -> object:
    """The leader, if it must check `if-unused` or `if-empty`.

    Without those, any node can delete a queue, even one that is down.
    """
    return await find_leader(call) if any(_conditions(call)) else None


async def delete(call: Call, queue: Queue, if_unused: bool, if_empty: bool) -> None:
    """One with dead letters goes through its leader, which sends those first."""
    topology.deletable_queue(call.session(), queue.name)
    if queue.settings.dead_letter_exchange is None or queue.is_down():
        await call.change(partial(check_and_delete, queue, if_unused, if_empty))
    else:
        await call.node.wait_for(call.node.now(partial(queue.backend.delete, if_unused, if_empty)))


@routes.delete("queues/{vhost}/{queue}", at=_find_checker)
async def delete_queue(call: Call) -> None:
    await delete(call, call.queue(), *_conditions(call))


@routes.delete("queues/{vhost}/{queue}/contents", at=find_leader)
async def purge_queue(call: Call) -> None:
    await call.node.wait_for(call.node.now(call.readable_queue().backend.purge))
