"""Route by the message's headers.

A binding is a set of conditions, and a message a set of facts of the same form: a name with a
value, or a name alone for its presence. Bindings are indexed by condition, so a message looks
only at those that it shares a fact with.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.exchanges.base import Content, Router, RoutingError, Rule, Rules

MODES: Final = ("all", "any", "all-with-x", "any-with-x")

Fact = tuple[str, object]


def comparable(value: object) -> object:
    """A hashable form in which text equals its bytes, and 1, 1.0 and true all differ."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, list):
        return (list, tuple([comparable(item) for item in value]))
    if isinstance(value, dict):
        return (dict, frozenset([(key, comparable(item)) for key, item in value.items()]))
    return (type(value), value)


def facts_of(headers: dict[str, object]) -> set[object]:
    facts: set[object] = set()
    for name, value in headers.items():
        facts.add((name, None))
        facts.add((name, comparable(value)))
    return facts


class Conditions:
    """What one binding asks for."""

    def __init__(self, arguments: dict[str, object]) -> None:
        mode = arguments.get("x-match", "all")
        if not isinstance(mode, str) or mode not in MODES:
            raise RoutingError(f"Invalid x-match field value {mode!r}; expected {', '.join(MODES)}")
        self.needs_all = mode.startswith("all")
        self.facts: list[Fact] = [
            (name, None if value is None else comparable(value))
            for name, value in arguments.items()
            if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
        ]


class HeadersRouter(Router):
    def __init__(self) -> None:
        self._always = Rules()
        self._by_fact: dict[object, dict[Rule, Conditions]] = {}
        self._indexed_under: dict[Rule, list[Fact]] = {}

    def bind(self, rule: Rule) -> None:
        conditions = Conditions(rule.arguments)
        facts = conditions.facts
        if conditions.needs_all and not facts:
            self._always.add(rule)
            return
        if conditions.needs_all:  # any one of them will find it, so take the least crowded
            facts = [min(facts, key=self._crowd)]
        self._indexed_under[rule] = facts
        for fact in facts:
            self._by_fact.setdefault(fact, {})[rule] = conditions

    def _crowd(self, fact: Fact) -> int:
        return len(self._by_fact.get(fact, ()))

    def unbind(self, rule: Rule) -> None:
        if rule not in self._indexed_under:
            self._always.remove(rule)
            return
        for fact in self._indexed_under.pop(rule):
            del self._by_fact[fact][rule]
            if not self._by_fact[fact]:
                del self._by_fact[fact]

    def route(self, key: bytes, content: Content, found: list[object]) -> None:
        self._always.collect(found)
        facts = facts_of(content.headers())
        for fact in facts:
            candidates = self._by_fact.get(fact)
            if candidates is not None:
                for rule, conditions in candidates.items():
                    if not conditions.needs_all or facts.issuperset(conditions.facts):
                        found.append(rule.destination)
