"""What Linux knows of another process."""

import re
import time
from pathlib import Path


def process_cpu_s(pid):
    """Each process has a clock, far finer than the 10 ms ticks in /proc."""
    return time.clock_gettime(~pid << 3 | 2)


def peak_resident_bytes(pid):
    """The most that it has had resident, by the kernel's own count."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024


def reset_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")
