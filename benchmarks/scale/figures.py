"""Take figures from a broker's process, and print them beside their bounds."""

import time
from contextlib import contextmanager

import psutil
from harness.processes import peak_resident_bytes

from support.load import MB


def peak_mb(broker):
    return peak_resident_bytes(broker.process.pid) / MB


def cpu_s(broker):
    """Unlike the time on the clock, this means something on a busy machine too."""
    return sum(psutil.Process(broker.process.pid).cpu_times()[:2])


class Figures:
    def __init__(self):
        self.misses = 0
        self.values = {}  # by label, in the order shown

    def last(self, label):
        return self.values[label][-1]

    def show(self, label, value, unit="", under=None):
        verdict = ""
        if under is not None:
            self.misses += value >= under
            verdict = f"{'under' if value < under else 'NOT UNDER'} {under}"
        number = f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
        print(f"  {label:52}{number:>12} {unit:4}{verdict}", flush=True)
        self.values.setdefault(label, []).append(value)
        return value

    @contextmanager
    def timed(self, label, under=None):
        started = time.perf_counter()
        yield
        self.show(label, time.perf_counter() - started, "s", under)
