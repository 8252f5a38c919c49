"""What every exchange type shares."""

# Compiled with mypyc.

from __future__ import annotations


class RoutingError(ValueError):
    """The binding or argument makes no sense for this type of exchange."""


class Rule:
    """A binding as a router sees it. `name` identifies the destination across restarts."""

    def __init__(
        self, key: bytes, arguments: dict[str, object], destination: object, name: str
    ) -> None:
        self.key = key
        self.arguments = arguments
        self.destination = destination
        self.name = name


class Content:
    """A message's properties, decoded only when a router asks."""

    def headers(self) -> dict[str, object]:
        raise NotImplementedError

    def property(self, name: str) -> object:
        raise NotImplementedError


class Router:
    def bind(self, rule: Rule) -> None:
        """Add a rule, or raise `RoutingError` and stay unchanged."""
        raise NotImplementedError

    def unbind(self, rule: Rule) -> None:
        """Remove a rule that was added."""
        raise NotImplementedError

    def route(self, key: bytes, content: Content, found: list[object]) -> None:
        """Append the matching destinations to `found`. One may come more than once."""
        raise NotImplementedError


class Rules:
    """Rules that match together: constant time to add and remove, a list to read."""

    def __init__(self) -> None:
        self._rules: dict[Rule, None] = {}
        self._destinations: list[object] | None = None

    def is_empty(self) -> bool:
        return not self._rules

    def add(self, rule: Rule) -> None:
        self._rules[rule] = None
        self._destinations = None

    def remove(self, rule: Rule) -> None:
        del self._rules[rule]
        self._destinations = None

    def collect(self, found: list[object]) -> None:
        if self._destinations is None:
            self._destinations = [rule.destination for rule in self._rules]
        for destination in self._destinations:
            found.append(destination)
