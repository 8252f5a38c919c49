"""The heading, the tab bar and the footer, which surround every view."""

from rich.text import Text

from amqp_server.management.monitor import words
from amqp_server.management.monitor.palette import ACCENT, BAD, GOOD, QUIET, SELECTED, WARNING
from amqp_server.management.monitor.state import Mode, State
from amqp_server.management.monitor.widgets import line, spread
from amqp_server.management.text import printable


def heading(state: State, width: int) -> Text:
    picture = state.picture
    overview = picture.vitals.overview
    product = overview.text("product_name") or "amqp-server"
    about = f" {overview.text('product_version')}  {printable(state.address)}"
    brand = line(" ", (product, f"bold {ACCENT}"), (about, QUIET))
    if picture.lost_at_s is not None:
        return spread(brand, line(("○ reconnecting ", f"bold {WARNING}")), width)
    status = line(("● live ", GOOD))
    if troubles := picture.troubles:
        alert = f"▲ {words.plural(len(troubles), 'problem')}  ", f"bold {troubles[0].colour}"
        status = line(alert, status)
    if state.view.columns and width >= 100:
        rates = (words.rate(overview.rate(event)) for event in ("publish", "deliver_get"))
        status = line(("in {}/s  out {}/s   ".format(*rates), QUIET), status)
    return spread(brand, status, width)


def tabs(state: State, width: int) -> Text:
    """The tab bar. On a narrow screen, titles are shortened and then left out."""
    views = [listing.view for listing in state.listings]
    roomy = sum(len(view.title) + 4 for view in views) <= width
    titles = [view.title if roomy else view.short_title or view.title for view in views]
    if sum(len(title) + 3 for title in titles) + 1 > width:
        titles = [title if tab == state.tab else "" for tab, title in enumerate(titles)]
    bar = line("" if roomy else " ")
    for tab, title in enumerate(titles):
        start = len(bar) - (not roomy)
        style = "" if tab == state.tab else ACCENT
        bar.append(line(" " * roomy, (str(tab + 1), style), f" {title}".rstrip(), " "))
        if tab == state.tab:
            bar.stylize(f"bold {SELECTED}", start)
    return bar


def footer(state: State, width: int) -> Text:
    listing = state.listing
    search = printable(listing.search)
    if state.notice:
        mark, colour = ("✘", BAD) if state.notice.failed else ("✔", GOOD)
        return line((f" {mark} {state.notice.text}", colour))
    if state.mode is Mode.FILTER:
        left = line((" /", f"bold {ACCENT}"), search, (" ", "reverse"), "  ")
        left.append(_hints([("enter", "keep"), ("esc", "clear")]))
    else:
        left = _hints(_keys(state))
    place = line()
    if listing.page and not state.detail:
        shown = search[:16] if state.mode is Mode.BROWSE else ""
        position = f" {min(listing.cursor + 1, listing.page.total):,}/{listing.page.total:,} "
        place = line((f" /{shown}" if shown else "", WARNING), (position, QUIET))
    return spread(left, place, width)


def _keys(state: State) -> list[tuple[str, str]]:
    if state.detail:
        keys = [("esc", "back"), ("↑↓", "scroll")]
    elif state.view.columns:
        keys = [("enter", "open"), ("/", "filter"), ("s", "sort")]
    else:
        keys = [("1-8", "views"), ("enter", "trouble")]
    return [*keys, *state.view.verbs, ("?", "help"), ("q", "quit")]


def _hints(keys: list[tuple[str, str]]) -> Text:
    return line(*(line(" ", (key, f"bold {ACCENT}"), (f" {does} ", QUIET)) for key, does in keys))
