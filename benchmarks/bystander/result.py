"""The figures of one event, and the bounds that they are held to."""

from dataclasses import dataclass, field

WAIT_BOUND_MS = 20
MEMORY_BOUND = 1.25  # times the limit


@dataclass
class Result:
    """A figure is None if the event failed before it could be taken."""

    event: str
    description: str
    disk: str
    size: int
    limit_mib: int
    is_exempt: bool
    broker: str = ""
    set_up_s: float | None = None
    took_s: float | None = None
    longest_ms: float | None = None
    p99_ms: float | None = None
    busy_ms: float | None = None  # the most processor time that the broker used in one wait
    round_trips: int = 0
    before_mib: float | None = None
    peak_mib: float | None = None
    after_mib: float | None = None
    alarm: bool | None = None  # whether one is up afterwards
    remarks: list = field(default_factory=list)
    error: str = ""
    bystander_error: str = ""

    @property
    def failures(self):
        found = [self.error] if self.error else []
        if self.bystander_error:
            found.append(f"the bystander failed: {self.bystander_error}")
        if not self.is_exempt:
            if (self.longest_ms or 0) >= WAIT_BOUND_MS:
                found.append("waited too long")
            if (self.peak_mib or 0) > self.limit_mib * MEMORY_BOUND:
                found.append("too much memory")
        return found
