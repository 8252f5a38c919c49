"""Route to the bindings whose key is the message's."""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.exchanges.base import Content, Router, Rule, Rules


class DirectRouter(Router):
    def __init__(self) -> None:
        self._by_key: dict[bytes, Rules] = {}

    def bind(self, rule: Rule) -> None:
        self._by_key.setdefault(rule.key, Rules()).add(rule)

    def unbind(self, rule: Rule) -> None:
        rules = self._by_key[rule.key]
        rules.remove(rule)
        if rules.is_empty():
            del self._by_key[rule.key]

    def route(self, key: bytes, content: Content, found: list[object]) -> None:
        rules = self._by_key.get(key)
        if rules is not None:
            rules.collect(found)
