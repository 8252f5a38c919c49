"""Time every feature beside RabbitMQ, and print a Markdown table with the worst ratio first.

Both brokers are started for the run. docs/performance.md says what each row does.
"""

import sys
from contextlib import ExitStack
from functools import partial

from harness import clients, operations, options
from harness.brokers import our_broker, rabbitmq_nodes
from harness.measuring import QUORUM, in_turn, load
from harness.operations import only_ours
from harness.results import Row, print_table, progress, worst_first

LARGE = 256 * 1024
_large = partial(load, size_bytes=LARGE, window=64, prefetch=32)
_backlog = partial(load, backlog=True, persistent=True, confirm=1000, size_bytes=1024)

CLIENT_BOUND = {
    "pika": clients.pika_stream,
    "pika-large": partial(clients.pika_stream, body=b"." * LARGE, batch=4),
    "pika-confirms": partial(clients.pika_stream, batch=10, confirmed=True),
    "aio-pika": clients.aio_pika_stream,
    "celery": clients.celery_tasks,
    "celery-transient": partial(clients.celery_tasks, delivery_mode=1),
    "get": clients.basic_get,
    "rpc-direct": partial(clients.rpc, direct=True),
    "rpc-exclusive": partial(clients.rpc, direct=False),
    "churn": clients.churn,
    "tls-large": _large(tls=True),
}
BROKER_BOUND = {
    "channels": load(channels=200, confirm=10, prefetch=10),
    "transactions-1": load(transaction=1, persistent=True),
    "transactions-100": load(transaction=100, persistent=True),
    "priorities": load(priorities=9),
    "ttl": load(queue_arguments={"x-message-ttl": 600_000}),
    "dead-letters": load(dead_letter_ms=1),
    "requeue": load(requeue=True),
    "headers": load(exchange_type="headers", queues=20),
    "consistent-hash": load(exchange_type="x-consistent-hash", queues=20),
    "tls": load(tls=True),
    "durable-large": _large(persistent=True, confirm=32),
    "durable-large-quorum": _large(persistent=True, confirm=32, queue_arguments=QUORUM),
    "huge": load(size_bytes=5_000_000, window=8, prefetch=4),
    "declares": partial(clients.declares, durable=True),
    "declares-exclusive": partial(clients.declares, durable=False),
    "binds": clients.binds,
    "backlog-fill": _backlog(phase=0),
    "backlog-drain": _backlog(phase=1),
    "delays": only_ours(load(delay_ms=10, window=50_000)),
    "pause-none": operations.undisturbed,
    "pause-checkpoints": operations.checkpoints,
    "pause-page-outs": operations.page_outs,
    "pause-departures": operations.departures,
    "cli-help": partial(operations.command_line, ours="--help", theirs="help"),
    "cli-status": partial(operations.command_line, ours="status", theirs="status"),
    "launch": operations.launch,
    "mirrored": only_ours(operations.mirrored),
    "uncompiled": operations.uncompiled,
}


def crowded(queues):
    """These come last, since their queues stay."""
    crowd = operations.Crowd(queues)
    return {
        "crowd-overview": crowd.http("overview"),
        "crowd-page": crowd.http("queues?page=1&page_size=100"),
        "crowd-list": crowd.http("queues"),
        "crowd-monitor": crowd.monitor,
        "crowd-pause": crowd.latency,
    }


def main():
    parser = options.parser(__doc__, seconds=1)
    options.add_choice(parser, CLIENT_BOUND | BROKER_BOUND | crowded(0), rounds=1)
    parser.add_argument("--queues", type=int, default=10_000, help="in the crowd rows")
    given = parser.parse_args()
    measures = CLIENT_BOUND | BROKER_BOUND | crowded(given.queues)
    rows = []
    with ExitStack() as stack:
        brokers = [stack.enter_context(our_broker())]
        brokers += [] if given.alone else stack.enter_context(rabbitmq_nodes(1))
        descriptions = [broker.describe() for broker in brokers]
        for name in given.only:
            sides = in_turn(measures[name], brokers, given.seconds, given.rounds)
            rows.append(progress(Row(name, *sides, by_cpu=name in CLIENT_BOUND)))
    return print_table(descriptions, worst_first(rows))


sys.exit(main())
