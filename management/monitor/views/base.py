"""What a view provides. Views hold no state; their `fetch` methods run in a feed's thread."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.console import Group, RenderableType
from rich.text import Text

from amqp_server.management.client import ApiClient, api_path
from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import History, Query, Record, RowPage
from amqp_server.management.monitor.palette import QUIET
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.queries import PAGE_SIZE, arrange, fetch_page
from amqp_server.management.monitor.table import Column
from amqp_server.management.monitor.widgets import Sections, card, line

BRANCHES_IN_LIST = 4
BRANCHES_IN_DETAIL = 200


@dataclass(frozen=True)
class Action:
    """A DELETE request that is made only once the user has said yes."""

    verb: str
    done: str
    subject: str
    consequence: str
    path: str


@dataclass
class Branch:
    label: Text
    branches: list["Branch"] = field(default_factory=list)


def more(hidden: float, noun: str) -> list[Branch]:
    return (
        [Branch(line((f"… {words.plural(hidden, f'more {noun}')}", QUIET)))] if hidden > 0 else []
    )


def tree_lines(branches: Sequence[Branch], indent: str = "") -> Iterator[Text]:
    for branch in branches:
        guide, below = ("╰─ ", "   ") if branch is branches[-1] else ("├─ ", "│  ")
        yield line((indent + guide, QUIET), branch.label)
        yield from tree_lines(branch.branches, indent + below)


def tree_card(title: str, branches: Sequence[Branch], empty: str = "none") -> RenderableType:
    return card(title, Group(*list(tree_lines(branches)) or [Text(empty, QUIET)]))


class View:
    """A list of the objects under `/api/{resource}`, each with a detail."""

    title: str
    short_title = ""
    resource = ""
    # The fields that name one object in its path under the resource. Empty if it has no path.
    path_fields: Sequence[str] = ("vhost", "name")
    empty = ""
    columns: Sequence[Column] = ()
    sort = "name"
    descending = False
    # What to ask the broker's paging for; or, for a list that comes whole, what a filter searches.
    fields: Sequence[str] = ()
    searched: Sequence[str] = ()
    # Each key that leads to an action, and its verb.
    verbs: Sequence[tuple[str, str]] = ()

    def rows_wanted(self, top: int, height: int) -> range:
        """Whole pages around the window, so that scrolling seldom needs a request."""
        if self.searched:
            return range(0)
        first, last = max(0, top - height) // PAGE_SIZE, (top + 2 * height) // PAGE_SIZE
        return range(first * PAGE_SIZE, (last + 1) * PAGE_SIZE)

    def fetch(self, api: ApiClient, query: Query) -> RowPage:
        path = api_path(self.resource)
        if self.searched:
            return arrange(list(map(Record, api.get(path))), query, self.searched)
        return fetch_page(api, path, query, self.fields)

    def path(self, record: Record) -> str:
        return api_path(self.resource, *map(record.raw, self.path_fields))

    def name(self, record: Record) -> str:
        return record.label()

    def branches(self, record: Record) -> list[Branch]:
        """The tree to draw under a row."""
        return []

    def fetch_detail(self, api: ApiClient, record: Record) -> Record:
        return Record(api.get(self.path(record))) if self.path_fields else record

    def detail(self, history: History, picture: Picture, width: int) -> Sections:
        """The sections about one object, of which `history` has at least one reading."""
        raise NotImplementedError

    def action(self, verb: str, record: Record) -> Action:
        raise NotImplementedError


class TreeView(View):
    """A list whose rows have branches, which are fetched only for the rows on the screen."""

    def rows_wanted(self, top: int, height: int) -> range:
        return range(top, top + height)

    def fetch(self, api: ApiClient, query: Query) -> RowPage:
        page = super().fetch(api, query)
        room = len(query.rows) + 2 * BRANCHES_IN_LIST
        for index in query.rows:
            if room > 0 and (record := page.rows.get(index)):
                self.fetch_branches(api, record, BRANCHES_IN_LIST)
                room -= 1 + len(list(tree_lines(self.branches(record))))
        return page

    def fetch_detail(self, api: ApiClient, record: Record) -> Record:
        detail = super().fetch_detail(api, record)
        self.fetch_branches(api, detail, BRANCHES_IN_DETAIL)
        return detail

    def fetch_branches(self, api: ApiClient, record: Record, limit: int) -> None:
        """Add to `record` what `branches` needs."""
        raise NotImplementedError
