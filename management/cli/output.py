"""Tables, JSON and progress bars. Results go to stdout; progress and questions go to stderr."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from amqp_server.management.text import printable

Item = dict[str, Any]
# Each heading, with the field to show under it or a function of the item.
Columns = Mapping[str, str | Callable[[Item], Any]]

_UNLIMITED_WIDTH = 1 << 20


def say(line: str, err: bool = False) -> None:
    click.echo(printable(line), err=err)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def flags(*names: str) -> Callable[[Item], list[str]]:
    """A column of those fields among `names` that are true."""
    return lambda item: [name.replace("_", "-") for name in names if item.get(name)]


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_as_setting(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    return "" if value is None else str(value)


def _as_setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def wide_console() -> Console:
    """A console for stdout that wraps lines only if that is a terminal."""
    return Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)


def print_table(rows: Sequence[Sequence[Any]], headings: Sequence[str] = ()) -> None:
    """Nothing is cut short: a terminal folds long cells, and a pipe gets one line for each row."""
    table = Table(box=None, pad_edge=False, show_header=bool(headings))
    for index, cells in enumerate(zip(*rows, strict=True)):
        table.add_column(
            headings[index].upper() if headings else "",
            justify="right" if any(isinstance(cell, int) for cell in cells) else "left",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(printable(_as_text(cell))) for cell in row))
    console = wide_console()
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def show(items: list[Item], columns: Columns, as_json: bool, plural: str) -> None:
    """Print the API's own JSON, or a table of the columns that have something in them."""
    if as_json:
        print_json(items)
    elif not items:
        say(f"No {plural}.", err=True)
    else:
        cells = {
            heading: [item.get(field) if isinstance(field, str) else field(item) for item in items]
            for heading, field in columns.items()
        }
        used = {heading: values for heading, values in cells.items() if any(map(_as_text, values))}
        print_table(list(zip(*used.values(), strict=True)), list(used))


@contextmanager
def progress(
    doing: str, total: int | None = None, wanted: bool = True
) -> Iterator[Callable[[int], None]]:
    """Show a bar while the block runs, if stderr is a terminal. Yields a way to advance it."""
    with Progress(
        TextColumn(doing),
        BarColumn(),
        TextColumn("{task.fields[count]}"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not (wanted and sys.stderr.isatty()),
    ) as bar:
        task = bar.add_task(doing, total=total, count="")

        def advance(steps: int) -> None:
            done = f"{bar.tasks[0].completed + steps:,.0f}"
            bar.update(task, advance=steps, count=f"{done} of {total:,}" if total else done)

        yield advance
