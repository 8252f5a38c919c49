"""The events, by subject. Importing a module registers its events."""

from bystander.event import EVENTS
from bystander.events import baseline, connections, disk, long_queues, timers, topology

__all__ = ["EVENTS", "baseline", "connections", "disk", "long_queues", "timers", "topology"]
