"""Route to every binding."""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.exchanges.base import Content, Router, Rule, Rules


class FanoutRouter(Router):
    def __init__(self) -> None:
        self._rules = Rules()

    def bind(self, rule: Rule) -> None:
        self._rules.add(rule)

    def unbind(self, rule: Rule) -> None:
        self._rules.remove(rule)

    def route(self, key: bytes, content: Content, found: list[object]) -> None:
        self._rules.collect(found)
