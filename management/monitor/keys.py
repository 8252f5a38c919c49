"""What each key does. Keys have prompt_toolkit's names, such as `c-m` for Enter."""

import sys
from collections.abc import Callable

from amqp_server.management.monitor.state import Mode, State

HELP = (
    ("1-8  tab  ← →", "switch view"),
    ("↑ ↓  j k", "move"),
    ("pgup pgdn  g G", "move by a page, or to either end"),
    ("enter  esc", "open a detail, and go back"),
    ("/", "filter; esc clears it"),
    ("s S  r", "sort by the next or previous column; reverse"),
    ("p", "purge a queue, after asking"),
    ("d", "delete what is selected, after asking"),
    ("c", "close a connection, after asking"),
    ("q", "quit"),
)
_ENTER = ("c-m", "c-j")
_LONGEST_FILTER = 255

_Handlers = dict[tuple[str, ...], Callable[[State], None]]
_ANYWHERE: _Handlers = {
    ("c-i", "right", "l"): lambda state: state.switch(state.tab + 1),
    ("s-tab", "left", "h"): lambda state: state.switch(state.tab - 1),
    ("down", "j"): lambda state: state.move(1),
    ("up", "k"): lambda state: state.move(-1),
    ("pagedown", " ", "c-f"): lambda state: state.move(state.listing.height),
    ("pageup", "c-b"): lambda state: state.move(-state.listing.height),
    ("home", "g"): lambda state: state.move(-sys.maxsize),
    ("end", "G"): lambda state: state.move(sys.maxsize // 2),
    _ENTER: State.open,
    ("escape", "c-h"): State.back,
    ("?", "f1"): lambda state: setattr(state, "mode", Mode.HELP),
    ("q",): lambda state: setattr(state, "finished", True),
}
_IN_A_LIST: _Handlers = {
    ("s", ">"): lambda state: state.listing.sort_by_next(1, state.picture),
    ("S", "<"): lambda state: state.listing.sort_by_next(-1, state.picture),
    ("r",): lambda state: state.listing.reverse(),
    ("/",): lambda state: setattr(state, "mode", Mode.FILTER),
}


def press(state: State, key: str) -> None:
    state.notice = None
    if key == "c-c":
        state.finished = True
    elif state.mode is Mode.CONFIRM:
        state.answer(yes=key in ("y", "Y"))
    elif state.mode is Mode.HELP:
        state.mode = Mode.BROWSE
    elif state.mode is Mode.FILTER:
        _edit_filter(state, key)
    else:
        _browse(state, key)


def paste(state: State, text: str) -> None:
    """Add pasted text to the filter. Elsewhere it is ignored, so a paste can't confirm a delete."""
    if state.mode is Mode.FILTER:
        state.listing.filter((state.listing.search + text.strip())[:_LONGEST_FILTER])


def _browse(state: State, key: str) -> None:
    if verb := dict(state.view.verbs).get(key):
        state.ask(verb)
    for tab in range(len(state.listings)):
        if key == str(tab + 1):
            state.switch(tab)
    in_a_list = state.view.columns and not state.detail
    for keys, handle in (_ANYWHERE | _IN_A_LIST if in_a_list else _ANYWHERE).items():
        if key in keys:
            handle(state)


def _edit_filter(state: State, key: str) -> None:
    listing = state.listing
    if key in ("escape", "c-u"):
        listing.filter("")
    elif key == "c-h":
        listing.filter(listing.search[:-1])
    elif len(key) == 1:
        listing.filter((listing.search + key)[:_LONGEST_FILTER])
    if key in ("escape", "up", "down", *_ENTER):
        state.mode = Mode.BROWSE
