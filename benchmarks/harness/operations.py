"""Measures of pauses, of the tools, and of brokers that are started for the purpose."""

import subprocess
import threading
from contextlib import ExitStack, closing

from pika import spec

from harness.brokers import OURS, our_broker, our_cluster, wait_for_copies
from harness.clients import open_channel
from harness.measuring import NotOffered, Sample, duration, load
from support.api import Api
from support.load import LoadClient
from support.process import COMMAND
from support.raw import method_frame
from support.waiting import wait_until

_PAUSE_S = 3  # at 40 MB a second: past the 32 MiB of a page-out and the 64 MiB of a checkpoint
_STEADY = {"percentile": "p99.9", "rate": 5000, "size_bytes": 8192}
_CROWD_CHANNELS = 20
_DEPARTING = 1000


def only_ours(measure):
    def measure_ours(broker, seconds):
        if broker.name != OURS:
            raise NotOffered
        return measure(broker, seconds)

    return measure_ours


def _across(pattern, measure, broker, seconds):
    """Of our broker, the figure counts only if it wrote such files meanwhile."""

    def files():
        return {(path.name, path.stat().st_mtime_ns) for path in broker.data_dir.glob(pattern)}

    before = files() if broker.data_dir else None
    sample = measure(broker, max(seconds, _PAUSE_S))
    assert before is None or files() - before, f"the broker wrote no {pattern}; run for longer"
    return sample


def undisturbed(broker, seconds):
    return load(**_STEADY)(broker, seconds)


def checkpoints(broker, seconds):
    return _across("snapshot", load(**_STEADY, persistent=True), broker, seconds)


def page_outs(broker, seconds):
    """A queue that nobody reads gets a copy of each message."""
    with open_channel(broker) as channel:
        hoard = channel.queue_declare("", exclusive=True).method.queue

        def bind(_, topology):
            channel.queue_bind(hoard, topology.exchange)

        measure = load(**_STEADY, exchange_type="fanout", before=bind)
        return _across("pages-*", measure, broker, seconds)


def departures(broker, seconds):
    """A crowd of idle clients hangs up, a second into the run."""
    with ExitStack() as crowd:
        for _ in range(_DEPARTING):
            crowd.enter_context(LoadClient(broker.url))
        leaving = threading.Timer(1, crowd.close)
        measure = load("p99.9", rate=5000, before=lambda *_: leaving.start())
        sample = measure(broker, max(seconds, _PAUSE_S))
        leaving.join()
        return sample


def _run(*command):
    subprocess.run(command, check=True, capture_output=True)


def command_line(broker, seconds, ours, theirs):
    argument = ours if broker.name == OURS else theirs
    return duration(broker, seconds, lambda: _run(*broker.control, argument))._replace(cpu_us=None)


def launch(broker, _seconds):
    return Sample(broker.launch_s * 1000, "ms")


def uncompiled(broker, seconds):
    """RabbitMQ stands beside it as it is."""
    if broker.name != OURS:
        return load()(broker, seconds)
    with our_broker(compiled=False) as plain:
        return load()(plain, seconds)


def mirrored(_broker, seconds):
    def wait(node, topology):
        wait_for_copies(node, topology.queues[0], 2)

    with our_cluster() as (node, *_), closing(Api(node.http_url)) as api:
        definition = {"ha-mode": "exactly", "ha-params": 2}
        api.put("policies", "/", "mirror", pattern="^perf", definition=definition)
        return load(size_bytes=1024, persistent=True, confirm=1000, before=wait)(node, seconds)


class Crowd:
    """Measures of a broker with many queues. They are declared at first need, and stay."""

    def __init__(self, queues):
        self._queues = queues
        self._owners = {}

    def _gather(self, broker):
        if broker.name in self._owners:
            assert self._owners[broker.name], "its queues could not be declared"
            return
        self._owners[broker.name] = None
        owners = [LoadClient(broker.url) for _ in range(_CROWD_CHANNELS)]
        for number in range(self._queues):
            declare = spec.Queue.Declare(queue=f"crowd.{number}", exclusive=True, nowait=True)
            owners[number % len(owners)].write(method_frame(declare))
        for owner in owners:
            owner.socket.settimeout(None)
            owner.round_trip()
        wait_until(lambda: broker.get("overview")["object_totals"]["queues"] >= self._queues, 60)
        self._owners[broker.name] = owners

    def http(self, path):
        def measure(broker, seconds):
            self._gather(broker)
            with closing(Api(broker.http_url)) as api:
                return duration(broker, seconds, lambda: api.client.get(path).raise_for_status())

        return measure

    def monitor(self, broker, seconds):
        self._gather(broker)
        return duration(
            broker, seconds, lambda: _run(*COMMAND, "monitor", broker.http_url, "--once")
        )

    def latency(self, broker, seconds):
        """The more objects there are, the longer a garbage collection takes."""
        self._gather(broker)
        return load("p99.9", rate=10_000, properties=True)(broker, max(seconds, _PAUSE_S))
