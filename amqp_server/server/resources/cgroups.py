"""How much memory this process can have: the machine's, or less within a control group."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

# By the controller that /proc/self/cgroup names: none in version 2, "memory" in version 1.
_LIMIT_FILES = {"": ("memory.max", "memory.high"), "memory": ("memory.limit_in_bytes",)}


def _limit_files(root: Path) -> Iterator[Path]:
    """An ancestor's limit binds too, and a container sees its own group as the topmost."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        for name in _LIMIT_FILES.get(controller, ()):
            for folder in Path(group), *Path(group).parents:
                yield root / "sys/fs/cgroup" / controller / folder.relative_to("/") / name


def available_memory_bytes(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError):  # not Linux
        for path in _limit_files(root):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(path.read_text()))
    return min(limits)
