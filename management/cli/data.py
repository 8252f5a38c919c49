"""`amqp-server data`: check, repair and back up a data directory."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click
import platformdirs

from amqp_server.broker.salvage import backlog_owners, check_definitions, salvage
from amqp_server.server.listeners import raise_descriptor_limit
from management.cli.configuration import ENV_PREFIX
from management.cli.empty_values import NonEmptyPath, refuse_empty
from management.text import printable
from persistence.backup import back_up
from persistence.disk import Directory
from persistence.errors import StorageError
from persistence.inspection import Inspection

_data_dir_option = click.option(
    "--data-dir",
    type=NonEmptyPath(exists=True, file_okay=False),
    callback=refuse_empty,
    default=lambda: platformdirs.user_data_path("amqp-server"),
    envvar=f"{ENV_PREFIX}_DATA_DIR",
    help="[default: your user data directory]",
)


@contextmanager
def _opened(path: Path, purpose: str, lock: bool = True) -> Iterator[Directory]:
    try:
        with closing(Directory(path, lock)) as directory:
            yield directory
    except (StorageError, OSError) as error:
        raise click.ClickException(printable(f"cannot {purpose} {path}: {error}")) from None


def _say(line: str) -> None:
    click.echo(printable(line))


def _broken_invariants(inspection: Inspection) -> list[str]:
    owners = backlog_owners(inspection.store)
    broken = [f"backlog {id} of {owners.get(id, 'no one')}: {it}" for id, it in inspection.broken]
    return broken + check_definitions(inspection.store)


def _has_faults(inspection: Inspection) -> bool:
    return bool(inspection.damaged or _broken_invariants(inspection))


def _inspect(directory: Directory) -> Inspection:
    inspection = Inspection(directory)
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


@click.group()
def data() -> None:
    """Check, repair or back up a data directory."""


@data.command()
@_data_dir_option
def check(data_dir: Path) -> None:
    """Read all that a stopped broker has stored, and name what is wrong. Changes nothing."""
    with _opened(data_dir, "check") as directory:
        if _has_faults(_inspect(directory)):
            raise click.ClickException("found damage; `amqp-server data repair` saves the rest")
    _say("no damage found")


@data.command()
@_data_dir_option
def repair(data_dir: Path) -> None:
    """Save all that is intact, and keep the damaged bytes aside. The broker must be stopped."""
    with _opened(data_dir, "repair") as directory:
        if data_dir.stat().st_uid != os.geteuid() and os.geteuid() == 0:
            raise StorageError("run this as its owner, who could not read files that root makes")
        inspection = _inspect(directory)
        if not _has_faults(inspection):
            _say("nothing to repair")
            return
        changes = salvage(inspection.store, int(time.time() * 1000))
        kept = [f"kept the bad bytes in {name}" for name in inspection.repair()]
        for line in [*changes, *kept]:
            _say(line)
        if left := _broken_invariants(Inspection(directory)):
            raise StorageError(f"a repair can't mend this: {'; '.join(left)}")
    _say("repaired")


@data.command()
@_data_dir_option
@click.argument("target", type=NonEmptyPath(file_okay=False))
def backup(data_dir: Path, target: Path) -> None:
    """Copy the data of a running or stopped broker to TARGET, a new or empty directory.

    The copy is checked. To restore it, serve it with --data-dir.
    """
    raise_descriptor_limit()  # every page file is open at once
    with (
        _opened(data_dir, "back up", lock=False) as source,
        _opened(target, f"back up {data_dir} to") as copy,
    ):
        if copy.names():
            raise StorageError("the target is not empty")
        back_up(source, copy)
        if _inspect(copy).damaged:
            raise StorageError("the copy has this damage, which the original probably shares")
    _say(f"backed up to {target}")
