"""Draw the whole screen from the state: heading, tabs, the view, and the keys that apply."""

from dataclasses import dataclass

from rich import box
from rich.align import Align
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.panel import Panel
from rich.segment import Segment, SegmentLines
from rich.style import Style
from rich.text import Text

from amqp_server.management.monitor import words
from amqp_server.management.monitor.bars import footer, heading, tabs
from amqp_server.management.monitor.keys import HELP
from amqp_server.management.monitor.palette import ACCENT, BAD, QUIET, SELECTED
from amqp_server.management.monitor.state import Detail, Listing, Mode, State
from amqp_server.management.monitor.table import Grid
from amqp_server.management.monitor.views.base import tree_lines
from amqp_server.management.monitor.views.overview import dashboard
from amqp_server.management.monitor.widgets import Sections, facts, fit, headline, line
from amqp_server.management.text import printable

Lines = list[list[Segment]]
_BARS = 3
_LIST_CHROME = 2


def list_height(screen_height: int) -> int:
    return max(1, screen_height - _BARS - _LIST_CHROME)


@dataclass
class Frame:
    state: State
    now_s: float

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        state, width = self.state, options.max_width
        height = max(1, (options.height or console.height) - _BARS)

        def render(part: RenderableType, width: int = width, height: int | None = None) -> Lines:
            return console.render_lines(part, options.update(width=width, height=height))

        if state.detail:
            body = _window(state, state.detail, render(_detail(state, state.detail, width)), height)
        elif state.view.columns:
            body = render(Group(*_list(state, width)))
        else:
            body = render(Group(*dashboard(state.picture, width, height)))
        body = Segment.set_shape(body, width, height)[:height]
        if dialog := _dialog(state, self.now_s):
            body = _overlay(body, render(dialog, min(width, 70)), width)
        yield heading(state, width)
        yield tabs(state, width)
        yield SegmentLines(body, new_lines=True)
        yield footer(state, width)


def _list(state: State, width: int) -> Sections:
    listing = state.listing
    grid = Grid(state.view.columns, listing.nearby, state.picture, width - 2, listing.sort)
    yield line(" ", grid.header(listing.sort, listing.descending))
    if listing.error or not listing.page or not listing.page.total:
        yield Align.center(_why_empty(listing), vertical="middle", height=listing.height)
        return
    lines: list[Text] = []
    index = listing.top
    while len(lines) < listing.height and index < listing.page.total:
        record = listing.page.rows.get(index)
        row = line(" ", grid.row(record) if record else ("…", QUIET))
        lines.append(line((fit(row, width).plain, SELECTED)) if index == listing.cursor else row)
        lines += tree_lines(state.view.branches(record), " ") if record else []
        index += 1
    yield from (lines + [line()] * listing.height)[: listing.height]
    yield _trouble_line(state)


def _why_empty(listing: Listing) -> Text:
    if listing.error:
        return Text(listing.error, BAD)
    if not listing.page:
        return Text("Loading…", QUIET)
    unmatched = f"Nothing matches '{printable(listing.search)}'. Esc clears the filter."
    return Text(unmatched if listing.search else listing.view.empty, QUIET)


def _trouble_line(state: State) -> Text:
    """The selected queue's trouble, or else the worst there is."""
    row, picture = state.listing.selected, state.picture
    troubles = (picture.troubles_of(row) if row else []) or picture.troubles
    return line(" ", headline(troubles[0])) if troubles else line()


def _detail(state: State, detail: Detail, width: int) -> RenderableType:
    if detail.error or not detail.history:
        return Text(f"\n {detail.error}", BAD) if detail.error else Text("\n Loading…", QUIET)
    return Group(*state.view.detail(detail.history, state.picture, width))


def _window(state: State, detail: Detail, lines: Lines, height: int) -> Lines:
    """The title of the detail, and the lines from its scroll position on."""
    room = height - 1
    detail.top = max(0, min(detail.top, len(lines) - room))
    below = len(lines) - detail.top - room
    title = [
        Segment(f" {state.view.title} › ", Style.parse(QUIET)),  # noqa: RUF001
        Segment(state.view.name(detail.subject), Style.parse("bold")),
        Segment(f"   ↓ {words.plural(below, 'more line')}" * (below > 0), Style.parse(QUIET)),
    ]
    return [title, *lines[detail.top :]]


def _dialog(state: State, now_s: float) -> Panel | None:
    picture = state.picture
    if action := state.question:
        question = Text.assemble(
            (f"{action.verb.capitalize()} {action.subject}?", "bold"),
            f"\n{action.consequence}\n\n",
            *((" y ", f"reverse {BAD}"), f" {action.verb}    ", (" n ", "reverse"), " cancel"),
        )
        return _box("Are you sure?", question, BAD)
    if state.mode is Mode.HELP:
        return _box("Keys", facts(HELP), ACCENT)
    if picture.lost_at_s is not None:
        waited = words.duration(now_s - picture.lost_at_s)
        note = f"\n\nTrying for {waited}. The figures behind are the last ones seen."
        return _box("Reconnecting", Text.assemble(picture.problem, (note, QUIET)), "yellow")
    return None


def _box(title: str, body: RenderableType, colour: str) -> Panel:
    return Panel(body, box.ROUNDED, title=Text(title, "bold"), border_style=colour, padding=(1, 2))


def _overlay(body: Lines, dialog: Lines, width: int) -> Lines:
    """`dialog` in the middle of `body`, which fades behind it."""
    faded = [[Segment("".join(s.text for s in row), Style.parse(QUIET))] for row in body]
    top = max(0, (len(body) - len(dialog)) // 2)
    for index, row in zip(range(top, len(body)), dialog, strict=False):
        taken = Segment.get_line_length(row)
        left = (width - taken) // 2
        before, _, after = (*Segment.divide(faded[index], [left, left + taken, width]), [], [])[:3]
        faded[index] = [*before, *row, *after]
    return faded
