"""Keep each queue and exchange of a virtual host under the policy that applies to it.

The table of policies changes at once, and a *pass* over all queues and exchanges follows as a
chore. Each goes straight from its old policy to the one that the table now gives it, and is
matched only against the new policies, unless its own has gone or was in doubt.
"""

from collections.abc import Iterable
from weakref import WeakValueDictionary

from amqp_server.broker.catalog import Postponed, run_through
from amqp_server.broker.policies import Policy, PolicyTable
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.services import Services
from amqp_server.runtime.chores import Chore, Steps
from amqp_server.runtime.future import Future, resolved


class _Choice:
    """The policy for a name, as of one version of the table."""

    def __init__(self, policy: Policy | None, version: int) -> None:
        self.policy = policy
        self.version = version


class PolicyUpdates(Chore):
    def __init__(
        self, services: Services, exchanges: dict[str, Exchange], queues: dict[str, Queue]
    ) -> None:
        super().__init__()
        self.table = PolicyTable()
        self._services = services
        self._exchanges = exchanges
        self._queues = queues
        self._version = 0
        self._unapplied = PolicyTable()  # those that no whole pass has seen
        self._latest = PolicyTable()  # of those, the ones that came after this pass began
        self._passes: Steps | None = None
        self._in_force = resolved()
        self._needs_pass = False
        # A postponed declare keeps its choice alive until it runs again.
        self._prepared: WeakValueDictionary[tuple[str, str], _Choice] = WeakValueDictionary()

    def put(self, policies: Iterable[Policy]) -> None:
        for policy in policies:
            if self.table.put(policy):
                self._unapplied.put(policy)
                self._latest.put(policy)
                self._on_changed()

    def remove(self, name: str) -> None:
        for table in self.table, self._unapplied, self._latest:
            table.remove(name)
        self._on_changed()

    def in_force(self) -> Future:
        """Ready once the changes so far have reached every queue and exchange."""
        return self._in_force

    def finish(self) -> None:
        """Bring them into force in one piece."""
        if self._passes is not None:
            run_through(self._passes)

    def choose(self, target: str, name: str) -> Policy | None:
        """For something new. Call it within a change before `claim`: it may be postponed."""
        if not self.table.by_name:
            return None
        if not self._services.catalog.may_spread():
            policy: Policy | None = run_through(self.table.choosing(target, name))
            return policy
        choice = self._prepared.get((target, name))
        if choice is None or choice.version != self._version:
            steps = self._preparing(target, name)
            prepared = self._services.scheduler.chores.run(steps, waits_for_disk=False)
            if not prepared.is_ready:
                raise Postponed(prepared)
            choice = prepared.value
        return choice.policy

    def _preparing(self, target: str, name: str) -> Steps:
        version = self._version
        choice = _Choice((yield from self.table.choosing(target, name)), version)
        self._prepared[target, name] = choice
        return choice

    def _on_changed(self) -> None:
        self._version += 1
        self._services.version += 1
        if not self._needs_pass:
            self._needs_pass, self._in_force = True, Future()
        if self._passes is None:
            self._passes = self._passing()
            self._services.scheduler.chores.start(self)

    def step(self) -> bool:
        chores = self._services.scheduler.chores
        return any(not chores.has_time() for _ in self._passes or ())

    def _passing(self) -> Steps:
        while self._needs_pass:
            self._needs_pass, self._latest, in_force = False, PolicyTable(), self._in_force
            for exchange in list(self._exchanges.values()):
                yield from self._updating(exchange, "exchanges")
            for name in list(self._queues):
                if queue := self._queues.get(name):
                    yield from self._updating(queue, queue.type.policy_target)
            self._unapplied = self._latest.copy()
            in_force.resolve()
        self._passes = None

    def _updating(self, thing: Queue | Exchange, target: str) -> Steps:
        yield None
        version = -1
        while version != self._version:
            version, current = self._version, thing.policy
            if current is None or self.table.by_name.get(current.name) is current:
                policy = yield from self._unapplied.choosing(target, thing.name, current)
            else:
                policy = yield from self.table.choosing(target, thing.name)
        if policy == current:
            thing.policy = policy
        elif isinstance(thing, Exchange):
            thing.apply_policy(policy)
            self._services.version += 1
        elif not thing.is_deleted:
            thing.apply_policy(policy)
