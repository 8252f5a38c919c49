"""Route each key to one destination, chosen in proportion to the weights in the binding keys.

This is rendezvous hashing: every destination scores the key, and the best score wins. The choice
depends only on names and weights, so it survives a restart, and adding or removing a destination
moves only the keys that it gains or loses.
"""

# Compiled with mypyc.

from __future__ import annotations

import math
from typing import Final

from xxhash import xxh3_64_intdigest

from amqp_server.exchanges.base import Content, Router, RoutingError, Rule

HASHABLE_PROPERTIES: Final = ("correlation_id", "message_id", "timestamp")
_BITS: Final = 30
_MASK: Final = (1 << _BITS) - 1
_MAX_WEIGHT_DIGITS: Final = 9


def _hash(data: bytes) -> int:
    return xxh3_64_intdigest(data) & _MASK


class RingMember:
    """A destination. As in RabbitMQ, only the first of its bindings gives it weight."""

    def __init__(self, rule: Rule) -> None:
        self.rules = [rule]
        self.weight = float(rule.key)
        self.seed = _hash(rule.name.encode())

    def score(self, hashed: int) -> float:
        mixed = hashed ^ self.seed
        for _ in range(3):
            mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6D & _MASK
        return self.weight / -math.log((mixed + 0.5) / (_MASK + 1))


class ConsistentHashRouter(Router):
    def __init__(self, arguments: dict[str, object]) -> None:
        self._header = arguments.get("hash-header")
        self._property = arguments.get("hash-property")
        self._members: dict[str, RingMember] = {}
        if self._header is not None and self._property is not None:
            raise RoutingError("hash-header and hash-property are mutually exclusive")
        if self._property is not None and self._property not in HASHABLE_PROPERTIES:
            raise RoutingError(f"Unsupported property: {self._property}")

    def bind(self, rule: Rule) -> None:
        key = rule.key
        if not (key.isdigit() and len(key) <= _MAX_WEIGHT_DIGITS and int(key) > 0):
            raise RoutingError(f"The binding key must be an integer greater than 0, not {key!r}")
        if rule.name in self._members:
            self._members[rule.name].rules.append(rule)
        else:
            self._members[rule.name] = RingMember(rule)

    def unbind(self, rule: Rule) -> None:
        member = self._members[rule.name]
        member.rules.remove(rule)
        if member.rules:
            member.weight = float(member.rules[0].key)
        else:
            del self._members[rule.name]

    def route(self, key: bytes, content: Content, found: list[object]) -> None:
        if self._header is not None:
            key = repr(content.headers().get(str(self._header))).encode()
        elif self._property is not None:
            key = repr(content.property(str(self._property))).encode()
        hashed = _hash(key)
        winner: RingMember | None = None
        best = 0.0
        for member in self._members.values():
            score = member.score(hashed)
            if score > best:
                winner, best = member, score
        if winner is not None:
            found.append(winner.rules[0].destination)
