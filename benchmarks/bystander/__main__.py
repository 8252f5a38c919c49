"""Run mass events on a broker, and measure how long a bystander waits meanwhile. Linux only.

Each event gets a broker of its own. The exit status is 1 if in any of them the bystander waits
20 ms or more, memory passes 1.25 times the limit, the result is wrong or the time runs out.
It needs the package's `test` extra, and a C compiler for the slow disk.
"""

import shlex
import signal
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from harness import options

from bystander import report
from bystander.events import EVENTS
from bystander.trial import Setting, run

DISKS = {"this": ["this"], "slow": ["slow"], "both": ["this", "slow"]}


def parse_arguments():
    parser = options.plain_parser(__doc__)
    options.add_only(parser, list(EVENTS))
    add = parser.add_argument
    add("--list", action="store_true", help="print the events and their sizes, and run none")
    add("--scale", type=float, default=10, help="times each event's usual size (default: 10)")
    add("--command", type=shlex.split, help="the amqp-server to run (default: this Python's)")
    add("--timeout", type=float, default=120, help="seconds for a set-up, and for an event")
    add("--dir", help="where to keep the data meanwhile")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    disk = parser.add_mutually_exclusive_group().add_argument
    disk(
        "--disk",
        choices=DISKS,
        default="this",
        help="slow: once the event is set up, syncs take 5 ms, and reads and writes 10 ms",
    )
    disk(
        "--wrap",
        type=shlex.split,
        metavar="PREFIX",
        help="start each broker under this command, in which {data} is the data directory; "
        "the event that hangs the disk does without it",
    )
    return parser.parse_args()


def main():
    given = parse_arguments()
    events = [EVENTS[name] for name in given.only]
    if given.list:
        report.print_events(events, given.scale)
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = []
    for disk in ["wrapped"] if given.wrap else DISKS[given.disk]:
        setting = Setting(given.command, given.wrap, disk, given.scale, given.timeout, given.dir)
        for event in events:
            results.append(run(event, setting))
            report.print_progress(results[-1])
            if given.json:
                given.json.write_text(report.as_json(results))
    report.print_table(results, given.scale)
    return 1 if any(result.failures for result in results) else 0


sys.exit(main())
