"""An event is a function that sets a broker up, does one large thing and checks the result."""

import math
import resource
from collections.abc import Callable
from dataclasses import dataclass

MIB = 2**20
LIMIT_MIB = 150
_SPARE_DESCRIPTORS = 500

# How much of the memory limit each of these needs. Definitions get a quota of half the limit.
QUEUE_BYTES = 9000
BINDING_BYTES = 2800
CONNECTION_BYTES = 22_000
UNACKED_BYTES = 3200

EVENTS = {}


@dataclass(frozen=True)
class Event:
    function: Callable
    usual_size: int
    needs_bytes: int = 0  # of the memory limit, for each unit of the size
    is_connections: bool = False  # so the limit on descriptors caps the size
    is_one_message: bool = False  # it isn't scaled, and its wait and memory are only reported
    hangs_disk: bool = False
    patience: int = 1  # times the timeout

    @property
    def name(self):
        return self.function.__name__.replace("_", "-")

    def size(self, scale):
        if self.is_one_message:
            return self.usual_size
        size = max(2, round(self.usual_size * scale))
        if self.is_connections:
            return min(size, resource.getrlimit(resource.RLIMIT_NOFILE)[1] - _SPARE_DESCRIPTORS)
        return size

    def limit_mib(self, scale):
        return max(LIMIT_MIB, 50 * math.ceil(self.size(scale) * self.needs_bytes / MIB / 50))

    def describe(self, scale):
        """The first line of the function's docstring, in which N stands for the size."""
        words = self.function.__doc__.splitlines()[0].removesuffix(".").split()
        return " ".join(f"{self.size(scale):,}" if word == "N" else word for word in words)


def event(usual_size, **traits):
    """Register a function, which is called with a `Trial` and the size."""

    def register(function):
        made = Event(function, usual_size, **traits)
        EVENTS[made.name] = made
        return function

    return register
