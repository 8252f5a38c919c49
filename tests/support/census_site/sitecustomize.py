"""Python loads this into a broker that has this folder on PYTHONPATH, and it collects no garbage.

SIGUSR1 has it write to the file CENSUS what a collection would find, and what is alive.
"""

import gc
import json
import os
import signal
from collections import Counter
from pathlib import Path

_collect, _get_objects = gc.collect, gc.get_objects


def _name(thing):
    kind = type(thing)
    return f"{kind.__module__}.{kind.__qualname__}"


def _count(*_):
    gc.set_debug(gc.DEBUG_SAVEALL)
    _collect()
    gc.set_debug(0)
    garbage = Counter(map(_name, gc.garbage))
    gc.garbage.clear()
    _collect()
    path = Path(os.environ["CENSUS"])
    counts = {"garbage": garbage, "alive": Counter(map(_name, _get_objects()))}
    path.with_suffix(".new").write_text(json.dumps(counts))
    path.with_suffix(".new").rename(path)


gc.disable()
gc.collect = gc.freeze = gc.get_objects = lambda *_: []
signal.signal(signal.SIGUSR1, _count)
