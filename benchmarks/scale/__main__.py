"""Measure the installed broker at scale: `python benchmarks/scale RUN`. Linux only.

Each run starts a broker of its own, prints its figures, deletes its data, and exits with 1 if a
figure is outside its bound. It needs the package's `test` extra.
"""

import argparse
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

import backlogs
import crowds
import soak
from figures import Figures

from support.process import BrokerProcess

TABLE = Path(__file__).resolve().parents[2] / "docs" / "reliability.md"
RUNS = {
    "backlog": backlogs.one_queue,
    "transient": partial(backlogs.one_queue, persistent=False),
    "priorities": backlogs.priorities,
    "many-backlogs": backlogs.many_queues,
    "no-acks": backlogs.no_acks,
    "offline-subscriber": backlogs.offline_subscriber,
    "connections": crowds.connections,
    "topology": crowds.topology,
    "soak": soak.soak,
}


def record(name, result):
    """Replace the last cell of that run's row."""
    row = re.compile(rf"^(\| `{name}` \|.*\|).*\|$", re.MULTILINE)
    text, count = row.subn(lambda match: f"{match[1]} {result} |", TABLE.read_text())
    assert count == 1, f"{TABLE} has {count} rows for {name}"
    TABLE.write_text(text)


def main():
    parser = argparse.ArgumentParser(prog="python benchmarks/scale", description=__doc__)
    names = [*RUNS, "all"]
    parser.add_argument("runs", nargs="+", choices=names, metavar="RUN", help=", ".join(names))
    parser.add_argument("--scale", type=float, default=1, help="multiplies counts and durations")
    parser.add_argument("--dir", help="where to keep the data meanwhile; up to 6 GB")
    parser.add_argument("--record", action="store_true", help=f"write results into {TABLE.name}")
    options = parser.parse_args()
    if options.record and options.scale != 1:
        parser.error("--record is for runs at full scale")
    misses = 0
    for name in RUNS if "all" in options.runs else options.runs:
        figures = Figures()
        with tempfile.TemporaryDirectory(dir=options.dir) as folder:
            broker = BrokerProcess(folder).start()
            print(f"{name}: {broker.banner.splitlines()[0]}", flush=True)
            try:
                result = RUNS[name](broker, figures, options.scale)
            finally:
                broker.kill()
        print(f"  {result}", flush=True)
        misses += figures.misses
        if options.record:
            record(name, f"{result}. **Outside its bound**" if figures.misses else result)
    return 1 if misses else 0


sys.exit(main())
