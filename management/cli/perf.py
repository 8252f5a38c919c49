"""`amqp-server perf`."""

import signal
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from amqp_server.client.address import BrokerAddress, parse_url
from amqp_server.client.errors import ClientError, ClosedByBroker, ConnectionLost
from amqp_server.management.cli.amqp import unreachable
from amqp_server.management.cli.api import Exit, Failure, ask_password
from amqp_server.management.cli.empty_values import NonEmptyPath
from amqp_server.management.cli.options import Decorator, Seconds, json_option, pairs_option
from amqp_server.management.cli.output import counted, print_json, say
from amqp_server.management.perf.load import prepared
from amqp_server.management.perf.report import Report
from amqp_server.management.perf.traffic import STAMP_BYTES
from amqp_server.management.perf.workload import EXCHANGE_TYPES, Workload
from amqp_server.wire.errors import AmqpError

_CLIENT_BOUND = 0.85
_DEFAULTS = Workload()
_POSITIVE, _NATURAL = click.IntRange(1), click.IntRange(0)
_SECONDS = Seconds(0.01, 10**7)
_MILLISECONDS = click.IntRange(0, 2**31 - 1)
_SIZE = click.IntRange(STAMP_BYTES, 512 << 20)


def _setting(names: str, kind: Any, help: str, field: str = "") -> Decorator:
    """An option for a field of `Workload`, with its default."""
    field = field or names.split()[-1][2:].replace("-", "_")
    default = getattr(_DEFAULTS, field)
    return click.option(
        *names.split(),
        field,
        type=kind,
        is_flag=kind is bool,
        default=default,
        show_default=bool(default),
        metavar="N" if isinstance(kind, click.IntRange | click.FloatRange) else None,
        help=help,
    )


@click.command()
@click.argument("url")
@_setting("-x --producers", _POSITIVE, "Connections that publish.")
@_setting("-y --consumers", _POSITIVE, "Connections that consume; more if a queue would have none.")
@_setting("--channels", click.IntRange(1, 65535), "Channels on each connection.")
@_setting("-q --queues", _POSITIVE, "Queues; all are durable.")
@pairs_option("-a", "--arg", "queue_arguments", help="A queue argument; may be repeated.")
@_setting("-t --exchange-type", click.Choice(EXCHANGE_TYPES), "How messages are routed.")
@_setting("--bindings", _POSITIVE, "Bindings in all; at least one for each queue.")
@_setting("-s --size", _SIZE, "Bytes in a body.", "size_bytes")
@_setting("--properties", bool, "Give each message ids of its own, a timestamp and headers.")
@_setting("-p --persistent", bool, "Publish with delivery mode 2.")
@_setting("--priorities", click.IntRange(0, 255), "Use priority queues, and priorities 0 to N.")
@_setting("--delay", _MILLISECONDS, "Wait N ms in a delayed exchange.", "delay_ms")
@_setting("--dead-letter", _MILLISECONDS, "First expire from a queue after N ms.", "dead_letter_ms")
@_setting("-c --confirm", _NATURAL, "Use confirms, with up to N unconfirmed on a channel.")
@_setting("--transaction", _NATURAL, "Publish in transactions of up to N messages.")
@_setting("--prefetch", click.IntRange(0, 65535), "Each consumer's prefetch; 0 is no limit.")
@_setting("--auto-ack", bool, "Don't acknowledge each message.")
@_setting("--requeue", bool, "Nack each message once, and accept it when it comes again.")
@_setting("-r --rate", _NATURAL, "Messages a second, in all; otherwise as many as possible.")
@_setting("--window", _POSITIVE, "Deliveries that may be under way before producers wait.")
@_setting("--backlog", bool, "Publish everything first, and then consume it.")
@_setting("-z --duration", _SECONDS, "Seconds to publish for.", "duration_s")
@_setting("-n --count", _NATURAL, "Unless 0, publish N messages, however long that takes.")
@_setting("--timeout", _SECONDS, "Seconds of silence after which to give up.", "timeout_s")
@click.option("--ca-file", type=NonEmptyPath(), help="The CA to trust for amqps.")
@json_option
def perf(url: str, ca_file: Path | None, as_json: bool, **settings: Any) -> None:
    """Put load on any AMQP 0-9-1 broker, and show rates and latency.

    URL is amqp://USER:PASSWORD@HOST:PORT/VHOST, or amqps:// for TLS. The run makes queues of its
    own and deletes them. It fails unless every message arrives, once.
    """
    try:
        target, workload = parse_url(url, ca_file), Workload(**settings)
    except ValueError as error:
        raise Failure(str(error), Exit.USAGE) from None
    target.password = target.password or ask_password(target.user)
    names = ["fill", "drain"] if workload.backlog else ["total"]
    reports = dict(zip(names, _run(target, workload), strict=True))
    if as_json:
        print_json({n: asdict(r) | {"per_second": r.per_second} for n, r in reports.items()})
        return
    for name, report in reports.items():
        messages = counted(report.messages, "message")
        say(f"{name}: {messages} in {report.seconds:.2f} s, {_describe(report)}")
    say("Every message arrived, once.")
    if any(report.client_cpu > _CLIENT_BOUND for report in reports.values()):
        say("This client used nearly a whole core, so the broker may be faster than shown.")


def _run(target: BrokerAddress, workload: Workload) -> list[Report]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with prepared(target, workload, lambda report: say(_describe(report), err=True)) as load:
            return list(load.phases())
    except ClosedByBroker as error:
        code = Exit.DENIED if error.code in (403, 530) else Exit.FAILED
        raise Failure(str(error), code) from None
    except (ConnectionLost, UnicodeError) as error:
        raise unreachable(target.host, target.port, error) from None
    except (ClientError, AmqpError) as error:
        raise Failure(str(error)) from None
    except KeyboardInterrupt:
        raise click.exceptions.Exit(Exit.INTERRUPTED) from None


def _describe(report: Report) -> str:
    counts = {"sent": report.published, "confirmed": report.confirmed, "received": report.delivered}
    parts = [f"{name} {count / report.seconds:,.0f}/s" for name, count in counts.items() if count]
    if report.latency_us:
        values = "/".join(f"{value / 1000:.2f}" for value in report.latency_us.values())
        parts.append(f"latency {'/'.join(report.latency_us)} {values} ms")
    return ", ".join([*parts, f"client CPU {report.client_cpu:.0%}"])
