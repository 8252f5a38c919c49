"""All that is known of the broker as a whole, which every view may draw on."""

from amqp_server.management.monitor.model import History, Record, Suspects, Vitals
from amqp_server.management.monitor.trouble import Detector, Trouble, broker_trouble


class Picture:
    def __init__(self) -> None:
        self.vitals = Vitals()
        self.history = History()
        self.fullest: list[Record] = []
        self.problem = ""
        self.lost_at_s: float | None = None
        self._detector = Detector()
        self._queue_trouble: list[Trouble] = []

    @property
    def troubles(self) -> list[Trouble]:
        """All current troubles, the severe ones first."""
        found = [*broker_trouble(self.vitals), *self._queue_trouble]
        return sorted(found, key=lambda trouble: not trouble.severe)

    @property
    def is_cluster(self) -> bool:
        return len(self.vitals.nodes) > 1 or self.vitals.overview.raw("cluster") is not None

    def troubles_of(self, row: Record) -> list[Trouble]:
        """Those of a queue, or of a subscription's queue."""
        address = row.raw("vhost"), row.raw("queue") or row.raw("name")
        return [trouble for trouble in self._queue_trouble if trouble.queue == address]

    def see_vitals(self, vitals: Vitals) -> None:
        self.vitals = vitals
        self.history.append(vitals.overview)
        self.problem, self.lost_at_s = "", None

    def see_suspects(self, suspects: Suspects, now_s: float) -> None:
        self.fullest = suspects.queues
        self._queue_trouble = self._detector.examine(suspects, now_s)

    def lose_contact(self, problem: str, now_s: float) -> None:
        """Keep the last figures, but forget trends, because a restarted broker counts from zero."""
        self.problem = problem
        self.lost_at_s = self.lost_at_s or now_s
        self._detector = Detector()
