"""Lay rows out in the width there is, dropping the columns that matter least."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.text import Text

from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import Record, rate_path
from amqp_server.management.monitor.palette import ACCENT, QUIET
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.widgets import fit, line

Cell = Callable[[Record, Picture], str | Text]
_WIDEST_GAP = 24


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a list. `sort` is the API's field to sort it by.

    If the columns don't fit, those with the highest `spare` are dropped first, and never one with
    0. A column that `grows` widens to fit its text, but beyond `width` only into room that is left
    over.
    """

    title: str
    width: int
    cell: Cell
    sort: str = ""
    spare: int = 0
    numeric: bool = False
    grows: bool = False
    cluster_only: bool = False


def applicable(columns: Iterable[Column], picture: Picture) -> list[Column]:
    return [column for column in columns if picture.is_cluster or not column.cluster_only]


def text_column(title: str, width: int, path: str, spare: int = 0, grows: bool = False) -> Column:
    return Column(title, width, lambda record, _: record.text(path), path, spare, grows=grows)


def number_column(
    title: str,
    path: str,
    spare: int = 0,
    spell: Callable[[float], str] = words.count,
    width: int = 7,
) -> Column:
    def cell(record: Record, _: Picture) -> Text:
        if not record.has_figures:
            return Text("-", QUIET)
        value = record.number(path)
        return Text(spell(value), "" if value else QUIET)

    return Column(title, max(width, len(title) + 1), cell, path, spare, numeric=True)


def rate_column(title: str, event: str, spare: int = 0) -> Column:
    return number_column(title, rate_path(event), spare, words.rate, width=6)


class Grid:
    """The columns that fit `width`, sized for the text of `records`."""

    def __init__(
        self,
        columns: Sequence[Column],
        records: Sequence[Record],
        picture: Picture,
        width: int,
        sort: str = "",
    ) -> None:
        self._picture = picture
        columns = applicable(columns, picture)
        wanted = {c: self._longest(c, records) if c.grows else c.width for c in columns}
        self._widths = {column: min(column.width, wanted[column]) for column in columns}
        for column in sorted(columns, key=lambda column: -column.spare):
            if self._needed() > width and column.spare and not (sort and column.sort == sort):
                del self._widths[column]
        # What is left goes to text that would be cut short, and only then to white space.
        self._widen(width, wanted)
        self._widen(width, {c: wanted[c] + _WIDEST_GAP * c.grows for c in columns})

    def _widen(self, width: int, limits: dict[Column, int]) -> None:
        """Deal out what is left of `width`, a cell at a time."""
        slack = width - self._needed()
        while slack > 0 and (short := [c for c, has in self._widths.items() if has < limits[c]]):
            for column in short[:slack]:
                self._widths[column] += 1
            slack -= len(short)

    def _longest(self, column: Column, records: Sequence[Record]) -> int:
        cells = (line(column.cell(record, self._picture)).cell_len for record in records)
        return max([len(column.title) + 1, *cells])

    def _needed(self) -> int:
        wider_gaps = sum(a.numeric and not b.numeric for a, b in pairwise(self._widths))
        return sum(self._widths.values()) + len(self._widths) - 1 + wider_gaps

    def header(self, sort: str = "", descending: bool = False) -> Text:
        def title(column: Column) -> Text:
            if sort and column.sort == sort:
                arrow = "▼" if descending else "▲"
                return Text(column.title[: self._widths[column] - 1] + arrow, f"bold {ACCENT}")
            return Text(column.title, f"bold {QUIET}")

        return self._join(title(column) for column in self._widths)

    def row(self, record: Record) -> Text:
        return self._join(line(column.cell(record, self._picture)) for column in self._widths)

    def _join(self, cells: Iterable[Text]) -> Text:
        joined = line()
        after_number = False
        for cell, (column, width) in zip(cells, self._widths.items(), strict=True):
            joined.append("  " if after_number and not column.numeric else " " if joined else "")
            joined.append(fit(cell, width, column.numeric))
            after_number = column.numeric
        return joined


def tabulate(
    columns: Sequence[Column], records: Sequence[Record], picture: Picture, width: int
) -> list[Text]:
    grid = Grid(columns, records, picture, width)
    return [grid.header(), *map(grid.row, records)]
