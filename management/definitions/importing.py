"""Import definitions into a running node, without holding up its clients.

A single node runs one import at a time, as a chore. Meanwhile its policies don't change and no
virtual host is deleted, and whoever names a queue or exchange that the import is to make waits for
its end. Whatever else clients change counts as done before or after it.

A cluster applies an import in one piece under its lock. The plan is made in steps beforehand, and
made again there if definitions have changed since.
"""

from functools import partial

from amqp_server.broker.broker import Broker
from amqp_server.broker.catalog import run_through
from amqp_server.broker.vhost import VirtualHost
from amqp_server.management.definitions.document import discarding
from amqp_server.management.definitions.fields import Fields
from amqp_server.management.definitions.import_plan import Plan, plan_at_once
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future
from amqp_server.server.node import Node
from amqp_server.wire.errors import AmqpError, ChannelError, ReplyCode


async def import_document(
    node: Node, document: Fields, only: VirtualHost | None, may_skip: bool
) -> Plan:
    """Returns once it is safe and in force. Only with `may_skip` is a plan with problems applied.

    Cancelling this doesn't stop it.
    """
    broker = node.broker
    run = partial(broker.scheduler.chores.run, waits_for_disk=False)
    if not broker.catalog.is_shared:
        steps = importing(broker, document, only, may_skip)
        plan: Plan = await node.wait_for(node.now(partial(run, steps)))
        return plan

    plan, version = Plan(broker, document, only), broker.version
    await node.wait_for(node.now(partial(run, plan.reading())))

    def apply() -> Plan:
        current = plan if broker.version == version else plan_at_once(broker, document, only)
        if may_skip or not current.problems:
            run_through(current.applying())
        return current

    return await node.change(apply) if may_skip or not plan.problems else plan


def importing(broker: Broker, document: Fields, only: VirtualHost | None, may_skip: bool) -> Steps:
    """A single node's import, as steps that return its plan."""
    catalog = broker.catalog
    while not catalog.last_import.is_ready:
        yield catalog.last_import
    ended = Future()
    plan = Plan(broker, document, only, ended)
    catalog.last_import = ended
    yield from _awaiting_policies(broker)  # or that pass would undo the plan's choices
    yield from plan.reading()
    yield from discarding(document)
    is_wanted = may_skip or not plan.problems
    is_applied = is_wanted and not broker.is_stopping
    if is_applied:
        yield broker.scheduler.chores.run(_applying(plan), is_atomic=True)
    yield from plan.releasing()
    ended.resolve()
    if is_applied:
        synced = catalog.synced(broker.store.definitions_position)
        yield from _awaiting_policies(broker)
        yield synced
    elif is_wanted:
        raise ChannelError(ReplyCode.RESOURCE_ERROR, "nothing was imported: the broker is stopping")
    return plan


def _applying(plan: Plan) -> Steps:
    """An error must not end the chore in the ordinary way, which would store half an import."""
    try:
        yield from plan.applying()
    except AmqpError as error:
        raise AssertionError(f"a step of an import has failed: {error.detail}") from error


def _awaiting_policies(broker: Broker) -> Steps:
    for vhost in list(broker.vhosts.values()):
        yield vhost.policy_updates.in_force()
