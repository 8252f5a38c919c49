"""`amqp-server data`: check, repair and back up a data directory."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click
import platformdirs

from amqp_server.broker.salvage import (
    backlog_owners,
    check_definitions,
    forget_seen,
    has_cluster_records,
    salvage,
)
from amqp_server.management.cli.configuration import ENV_PREFIX
from amqp_server.management.cli.empty_values import NonEmptyPath, refuse_empty
from amqp_server.management.text import printable
from amqp_server.persistence.backup import back_up
from amqp_server.persistence.errors import StorageError, Unreadable
from amqp_server.persistence.inspection import Inspection
from amqp_server.persistence.journal_scan import Stretch
from amqp_server.persistence.retrying import BLOCK_BYTES, RetryingDirectory
from amqp_server.server.listeners import raise_descriptor_limit
from amqp_server.server.node import CLUSTER_KEY

_data_dir_option = click.option(
    "--data-dir",
    type=NonEmptyPath(exists=True, file_okay=False),
    callback=refuse_empty,
    default=lambda: platformdirs.user_data_path("amqp-server"),
    envvar=f"{ENV_PREFIX}_DATA_DIR",
    help="[default: your user data directory]",
)
_skip_option = click.option(
    "--skip-bad-sectors",
    "skips",
    is_flag=True,
    help="Count what keeps giving an I/O error as damaged. Only for a disk that won't recover.",
)
_READ_ADVICE = (
    "; no message was given up. Try again once the disk works, or add --skip-bad-sectors if it "
    "never will"
)
_LOST_IDENTITY = (
    "this node's identity in its cluster is lost. Start it with its usual options: it joins as a "
    "new node, and hands its messages to their queues. Then `cluster promote` it if a queue is "
    "down, and `cluster forget` its old self, which `cluster status` lists"
)


@contextmanager
def _opened(
    path: Path, purpose: str, lock: bool = True, skips: bool = False
) -> Iterator[RetryingDirectory]:
    try:
        with closing(RetryingDirectory(path, lock, skips)) as directory:
            yield directory
    except (StorageError, OSError) as error:
        cause = error.__cause__ if isinstance(error, Unreadable) else error
        advice = _READ_ADVICE if getattr(cause, "errno", None) == errno.EIO else ""
        raise click.ClickException(printable(f"cannot {purpose} {path}: {error}{advice}")) from None


def _say(line: str) -> None:
    click.echo(printable(line))


def _broken_invariants(inspection: Inspection) -> list[str]:
    owners = backlog_owners(inspection.store)
    broken = [f"backlog {id} of {owners.get(id, 'no one')}: {it}" for id, it in inspection.broken]
    return broken + check_definitions(inspection.store)


def _has_faults(inspection: Inspection) -> bool:
    return bool(inspection.damaged or _broken_invariants(inspection))


def _note_skipped_journal(directory: RetryingDirectory, inspection: Inspection) -> None:
    """Record the journal's skipped sectors as damage.

    They are read as zeros, which at the journal's end would otherwise pass for unused space.
    """
    for name in inspection.journal.names:
        for offset in sorted(directory.bad_offsets.get(name, ())):
            stretch = Stretch(name, offset, BLOCK_BYTES, "a bad sector")
            inspection.journal.damaged.append(stretch)
            inspection.damaged.append(stretch)


def _inspect(directory: RetryingDirectory) -> Inspection:
    inspection = Inspection(directory)
    _note_skipped_journal(directory, inspection)
    for stretch in inspection.damaged:
        _say(str(stretch.as_error()))
    for tail in inspection.journal.torn:
        _say(f"{tail.name} ends in an unfinished write at offset {tail.offset}, as after a crash")
    owners = backlog_owners(inspection.store)
    for id, count in inspection.lost.items():
        _say(f"{count} messages of {owners.get(id, 'a lost queue')} are unreadable")
    for problem in _broken_invariants(inspection):
        _say(f"broken invariant: {problem}")
    if inspection.journal.damaged:
        _say("any publishes, acknowledgements and definitions in those batches are lost")
    _say(f"{sum(each.ready for each in inspection.store.backlogs.values())} messages are intact")
    return inspection


def _require_owner(data_dir: Path) -> None:
    if data_dir.stat().st_uid != os.geteuid() and os.geteuid() == 0:
        raise StorageError("run this as its owner, who could not read files that root makes")


@click.group()
def data() -> None:
    """Check, repair or back up a data directory."""


@data.command()
@_data_dir_option
@_skip_option
def check(data_dir: Path, skips: bool) -> None:
    """Read all that a stopped broker has stored, and name what is wrong. Changes nothing."""
    with _opened(data_dir, "check", skips=skips) as directory:
        if _has_faults(_inspect(directory)):
            raise click.ClickException("found damage; `amqp-server data repair` saves the rest")
    _say("no damage found")


@data.command()
@_data_dir_option
@_skip_option
def repair(data_dir: Path, skips: bool) -> None:
    """Save all that is intact, and keep the damaged bytes aside. The broker must be stopped."""
    with _opened(data_dir, "repair", skips=skips) as directory:
        _require_owner(data_dir)
        inspection = _inspect(directory)
        if not _has_faults(inspection):
            _say("nothing to repair")
            return
        store = inspection.store
        changes = salvage(store, int(time.time() * 1000))
        if inspection.has_lost():
            forget_seen(store)
        if has_cluster_records(store) and not store.is_defined(CLUSTER_KEY):
            changes.append(_LOST_IDENTITY)
        kept = [f"kept the bad bytes in {name}" for name in inspection.repair()]
        for line in [*changes, *kept]:
            _say(line)
        if left := _broken_invariants(Inspection(directory)):
            raise StorageError(f"a repair can't mend this: {'; '.join(left)}")
    _say("repaired")


@data.command()
@_data_dir_option
def rejoin(data_dir: Path) -> None:
    """Let a node that its cluster has forgotten join again as a new one, with its messages.

    It must be stopped. At its next start it hands the messages to their queues, or to lost+found.
    """
    with _opened(data_dir, "change") as directory:
        _require_owner(data_dir)
        inspection = _inspect(directory)
        if _has_faults(inspection):
            raise StorageError("it is damaged; run `amqp-server data repair` first")
        identity = inspection.store.definition(CLUSTER_KEY)
        if identity is None:
            raise StorageError("it belongs to no cluster")
        forget_seen(inspection.store)  # the cluster can no longer tell whether it was put back
        inspection.store.define(CLUSTER_KEY, identity | {"disk": None, "has_joined": False})
        inspection.repair()
    _say("at its next start, this node joins its cluster as a new one")


@data.command()
@_data_dir_option
@click.argument("target", type=NonEmptyPath(file_okay=False))
@_skip_option
def backup(data_dir: Path, target: Path, skips: bool) -> None:
    """Copy the data of a running or stopped broker to TARGET, a new or empty directory.

    The copy is checked. To restore it, serve it with --data-dir.
    """
    raise_descriptor_limit()  # every page file is open at once
    with (
        _opened(data_dir, "back up", lock=False, skips=skips) as source,
        _opened(target, f"back up {data_dir} to") as copy,
    ):
        if copy.names():
            raise StorageError("the target is not empty")
        back_up(source, copy)
        if _inspect(copy).damaged:
            raise StorageError("the copy has this damage, which the original probably shares")
    _say(f"backed up to {target}")
