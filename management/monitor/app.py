"""The main loop: take in keys and answers, point the feeds at what is on the screen, and draw."""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from prompt_toolkit.keys import Keys

from amqp_server.management.client import ApiClient, Refused
from amqp_server.management.monitor import keys
from amqp_server.management.monitor.feed import ApiError, Feed, attempt, expected
from amqp_server.management.monitor.frame import Frame, list_height
from amqp_server.management.monitor.model import Record, RowPage, Suspects, Vitals
from amqp_server.management.monitor.queries import fetch_suspects, fetch_vitals
from amqp_server.management.monitor.state import Notice, State
from amqp_server.management.monitor.terminal import Terminal
from amqp_server.management.monitor.views.base import Action
from amqp_server.management.text import printable

_CLOCK_TICK_S = 1


class Monitor:
    def __init__(self, api: ApiClient, terminal: Terminal, interval_s: float) -> None:
        self.state = State(api.url.partition("://")[2])
        self._api = api
        self._terminal = terminal
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._vitals = Feed[Vitals](interval_s, self._post, self._see_vitals, rest_per_work=0)
        self._suspects: Feed[Suspects] = Feed(interval_s, self._post, self._see_suspects)
        self._rows: Feed[RowPage] = Feed(interval_s, self._post, self._see_rows)
        self._detail: Feed[Record] = Feed(interval_s, self._post, self._see_detail)
        self._aim: object = None

    def run(self, vitals: Vitals) -> None:
        self.state.picture.see_vitals(vitals)
        self._vitals.follow(partial(fetch_vitals, self._api))
        self._suspects.follow(partial(fetch_suspects, self._api))
        while not (self.state.finished or self._terminal.ended):
            self._draw()
            self._read_keys()
            self._aim_feeds()
            while not self._inbox.empty():
                self._inbox.get()()
            while self.state.approved:
                action = self.state.approved.pop(0)
                threading.Thread(target=self._perform, args=[action], daemon=True).start()

    def _draw(self) -> None:
        listing = self.state.listing
        listing.height = list_height(self._terminal.measure().lines)
        listing.scroll()
        self._aim_feeds()
        self._terminal.draw(Frame(self.state, time.monotonic()))

    def _read_keys(self) -> None:
        for press in self._terminal.wait(_CLOCK_TICK_S):
            if press.key is Keys.ControlZ:
                self._terminal.suspend()
            elif press.key is Keys.BracketedPaste:
                keys.paste(self.state, press.data)
            else:
                name = press.key.value if isinstance(press.key, Keys) else press.key
                keys.press(self.state, name)

    def _aim_feeds(self) -> None:
        """Fetch only what is shown. Answers about anything else are dropped from here on."""
        view, detail, query = self.state.view, self.state.detail, self.state.listing.query
        if self._aim != (aim := detail or (view, query)):
            self._aim = aim
            listed = view.columns and not detail
            self._rows.follow(partial(view.fetch, self._api, query) if listed else None)
            self._detail.follow(
                partial(view.fetch_detail, self._api, detail.subject) if detail else None
            )

    def _post(self, work: Callable[[], None]) -> None:
        self._inbox.put(work)
        self._terminal.wake()

    def _see_vitals(self, outcome: Vitals | ApiError) -> None:
        if isinstance(outcome, Vitals):
            self.state.picture.see_vitals(outcome)
        else:
            self.state.picture.lose_contact(_reason(outcome), time.monotonic())

    def _see_suspects(self, outcome: Suspects | ApiError) -> None:
        if isinstance(outcome, Suspects):
            self.state.picture.see_suspects(outcome, time.monotonic())

    def _see_rows(self, outcome: RowPage | ApiError) -> None:
        if isinstance(outcome, RowPage):
            self.state.listing.show(outcome)
        elif isinstance(outcome, Refused):
            self.state.listing.error = _reason(outcome)

    def _see_detail(self, outcome: Record | ApiError) -> None:
        if detail := self.state.detail:
            if isinstance(outcome, Record):
                detail.subject, detail.error = outcome, ""
                detail.history.append(outcome)
            elif isinstance(outcome, Refused):
                detail.error = "It is gone." if outcome.status == 404 else _reason(outcome)

    def _perform(self, action: Action) -> None:
        outcome = attempt(partial(self._api.request, "DELETE", action.path))
        self._post(lambda: self._report(action, expected(outcome)))

    def _report(self, action: Action, outcome: object) -> None:
        if isinstance(outcome, ApiError):
            told = f"Could not {action.verb} {action.subject}: {printable(str(outcome))}"
            self.state.notice = Notice(told, failed=True)
            return
        self.state.notice = Notice(f"{action.done} {action.subject}")
        detail = self.state.detail
        if detail and self.state.view.verbs and self.state.view.path(detail.subject) == action.path:
            self.state.detail = None
        for feed in (self._suspects, self._rows, self._detail):
            feed.refresh()


def _reason(error: ApiError) -> str:
    prefix = f"The broker answered {error.status}: " if isinstance(error, Refused) else ""
    return printable(f"{prefix}{error}")
