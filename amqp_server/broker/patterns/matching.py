"""Match users' regular expressions as RabbitMQ does, without letting one hang the broker.

A short pattern can backtrack for years over a short name, so each search has a time limit. Its
answer may therefore be "unknown", as it is for a stored pattern that only an earlier release
accepted. Each caller decides what is safe then.
"""

from __future__ import annotations

import re
import time
from functools import lru_cache
from typing import TYPE_CHECKING

from amqp_server.runtime.log_limit import limited_log
from amqp_server.wire.errors import ChannelError, precondition_failed
from amqp_server.wire.tables import to_bytes

if TYPE_CHECKING:
    import regex

log = limited_log(__name__)

EVERYTHING = ".*"
_LIMIT_S = 0.002
_TRIES = 2  # or one hiccup of the machine could pass for a slow pattern
_SHOWN_CHARACTERS = 100
_LEADING_LITERAL = re.compile(r"\^?((?:[A-Za-z0-9_:/-]|\\[./-])*)")


class Pattern:
    """Raises `ChannelError` when made from a pattern that is invalid or not supported."""

    def __init__(self, text: str, ignore_case: bool = False) -> None:
        import regex  # only now, since a broker without patterns starts sooner without these

        from amqp_server.broker.patterns.pcre import Unsupported, translate

        self.text = text
        try:
            translated = translate(to_bytes(text), ignore_case)
        except Unsupported as error:
            shown = text[:_SHOWN_CHARACTERS]
            raise precondition_failed(
                f"'{shown}' is not a regular expression that this broker supports: {error}"
            ) from None
        self._regex: regex.Pattern[bytes] = regex.compile(translated, regex.V0, cache_pattern=False)

    def search(self, name: str) -> bool | None:
        """Whether it matches anywhere in the name, or None if that takes too long to tell."""
        subject, timeouts = to_bytes(name), 0
        while timeouts < _TRIES:
            started_s = time.thread_time()
            try:
                return self._regex.search(subject, concurrent=False, timeout=_LIMIT_S) is not None
            except TimeoutError:  # the library's clock also runs while this thread doesn't
                timeouts += time.thread_time() - started_s > _LIMIT_S / 2
        return None


@lru_cache(1024)
def _compiled(pattern: str) -> Pattern | str:
    """The pattern, or why it is refused."""
    try:
        return Pattern(pattern)
    except ChannelError as error:
        return error.detail


def problem_with(pattern: str) -> str | None:
    compiled = None if pattern == EVERYTHING else _compiled(pattern)
    return compiled if isinstance(compiled, str) else None


def _split(pattern: str) -> tuple[str, str]:
    """Text that is in every name which the pattern matches, and the pattern's rest after that."""
    literal = _LEADING_LITERAL.match(pattern)
    if literal is None or "|" in pattern:
        return "", pattern
    text, rest = literal[1].replace("\\", ""), pattern[literal.end() :]
    is_whole = rest in ("", "$") or rest[0] in ".["  # or its last character may be optional
    return text if is_whole else text[:-1], rest


class StoredPattern:
    """A pattern that may be one which this release refuses. It stays compiled while it is kept."""

    def __init__(self, text: str) -> None:
        self._compiled = None if text == EVERYTHING else _compiled(text)
        required, rest = ("", text) if isinstance(self._compiled, str) else _split(text)
        self.required_text = required  # looking for it is a hundred times quicker than a search
        self.is_anchored = bool(required) and text.startswith("^")  # names start with that text
        self.may_backtrack = rest not in ("", "$", EVERYTHING)

    def search(self, name: str) -> bool | None:
        return True if self._compiled is None else _search(self._compiled, name)


def is_found(pattern: str, name: str) -> bool | None:
    """Whether the pattern matches anywhere in the name, or None if that can't be told."""
    return pattern == EVERYTHING or _search(_compiled(pattern), name)


def _search(compiled: Pattern | str, name: str) -> bool | None:
    if isinstance(compiled, str):  # which was logged when it was restored
        return None
    found = compiled.search(name)
    if found is None:
        log.warning("the pattern %r takes too long on %r", compiled.text, name)
    return found
