"""Where the user is: the view, the cursor, an open detail, a question. No I/O happens here."""

from dataclasses import dataclass, field
from enum import Enum, auto

from amqp_server.management.monitor.model import History, Query, Record, RowPage
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.queries import PAGE_SIZE
from amqp_server.management.monitor.table import applicable
from amqp_server.management.monitor.views.base import Action, View, tree_lines
from amqp_server.management.monitor.views.tabs import VIEWS


class Mode(Enum):
    BROWSE = auto()
    FILTER = auto()
    CONFIRM = auto()
    HELP = auto()


class Listing:
    """One view's place in its list, kept while other views are looked at."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.sort, self.descending = view.sort, view.descending
        self.search = self.error = ""
        self.page: RowPage | None = None
        self.cursor = self.top = 0
        self.height = 1
        self._follows = False

    @property
    def query(self) -> Query:
        rows = self.view.rows_wanted(self.top, self.height)
        return Query(self.sort, self.descending, self.search, rows)

    @property
    def selected(self) -> Record | None:
        return self.page.rows.get(self.cursor) if self.page else None

    @property
    def nearby(self) -> list[Record]:
        """The rows in and around the window. Columns are sized to these, so scrolling is steady."""
        start = self.top // PAGE_SIZE * PAGE_SIZE
        rows = self.page.rows if self.page else {}
        return [rows[at] for at in range(start, start + PAGE_SIZE + self.height) if at in rows]

    def show(self, page: RowPage) -> None:
        """Take a new page. If the user has picked a row, the cursor follows it to its new place."""
        chosen = self.selected if self._follows else None
        self.page, self.error = page, ""
        if chosen and not (self.selected and self.selected.key == chosen.key):
            places = (index for index, row in page.rows.items() if row.key == chosen.key)
            self.cursor = next(places, self.cursor)
        self.scroll()

    def move(self, rows: int) -> None:
        self.cursor += rows
        self._follows = self.cursor > 0
        self.scroll()

    def scroll(self) -> None:
        """Keep the cursor in the list, and it and its branches in the window."""
        total = self.page.total if self.page else 0
        self.cursor = max(0, min(self.cursor, total - 1))
        self.top = max(0, min(self.top, self.cursor), self.cursor - self.height + 1)
        while self.top < self.cursor and self._lines(self.top, self.cursor + 1) > self.height:
            self.top += 1
        near_end = total - self.top < self.height
        while near_end and self.top and self._lines(self.top - 1, total, unknown=99) <= self.height:
            self.top -= 1

    def _lines(self, start: int, stop: int, unknown: int = 1) -> int:
        rows = [self.page.rows.get(index) if self.page else None for index in range(start, stop)]
        return sum(
            1 + len(list(tree_lines(self.view.branches(row)))) if row else unknown for row in rows
        )

    def sort_by_next(self, step: int, picture: Picture) -> None:
        """Sort by the next or previous column: numbers descending, and text ascending."""
        if columns := [each for each in applicable(self.view.columns, picture) if each.sort]:
            place = [column.sort for column in columns].index(self.sort)
            column = columns[(place + step) % len(columns)]
            self.sort, self.descending = column.sort, column.numeric
            self._rewind()

    def reverse(self) -> None:
        self.descending = not self.descending
        self._rewind()

    def filter(self, search: str) -> None:
        self.search = search
        self._rewind()

    def _rewind(self) -> None:
        self.cursor = self.top = 0
        self._follows = False


@dataclass(eq=False)
class Detail:
    subject: Record
    history: History = field(default_factory=History)
    top: int = 0
    error: str = ""


@dataclass
class Notice:
    text: str
    failed: bool = False


class State:
    def __init__(self, address: str) -> None:
        self.address = address
        self.picture = Picture()
        self.listings = [Listing(view) for view in VIEWS]
        self.tab = 0
        self.mode = Mode.BROWSE
        self.detail: Detail | None = None
        self.question: Action | None = None
        self.approved: list[Action] = []
        self.notice: Notice | None = None
        self.finished = False

    @property
    def listing(self) -> Listing:
        return self.listings[self.tab]

    @property
    def view(self) -> View:
        return self.listing.view

    def switch(self, tab: int) -> None:
        self.tab, self.detail = tab % len(self.listings), None

    def move(self, rows: int) -> None:
        if self.detail:
            self.detail.top = max(0, self.detail.top + rows)
        else:
            self.listing.move(rows)

    def open(self) -> None:
        subject = self.listing.selected if self.view.columns else Record()
        if subject and not self.detail:
            self.detail = Detail(subject)

    def back(self) -> None:
        if self.detail:
            self.detail = None
        elif self.listing.search:
            self.listing.filter("")

    def ask(self, verb: str) -> None:
        """Ask to confirm `verb` on the selected object. The choice holds if the list changes."""
        if subject := self.detail.subject if self.detail else self.listing.selected:
            self.question, self.mode = self.view.action(verb, subject), Mode.CONFIRM

    def answer(self, yes: bool) -> None:
        if yes and self.question:
            self.approved.append(self.question)
        self.question, self.mode = None, Mode.BROWSE
