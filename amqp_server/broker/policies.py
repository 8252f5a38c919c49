"""Policies: settings for every queue or exchange whose name matches a pattern."""

from __future__ import annotations

import copy
import math
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from amqp_server.broker.arguments import (
    APPLY_TO,
    ARGUMENTS,
    LIMITS,
    Check,
    one_of,
    short_text,
    whole_number,
)
from amqp_server.broker.patterns.matching import StoredPattern
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.log_limit import limited_log
from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.tables import Table

log = limited_log(__name__)

_KEYS: dict[str, Check] = {
    name.removeprefix("x-"): argument.check
    for name, argument in ARGUMENTS.items()
    if argument.in_policies
} | {
    "alternate-exchange": short_text,
    "target-group-size": whole_number(1),
    "ha-mode": one_of("all", "exactly", "nodes"),
    "ha-sync-mode": one_of("automatic", "manual"),
}
_DEAD_LETTER_KEY = "dead-letter-routing-key"
_GROUP_SIZE = "target-group-size"
_RANK = attrgetter("rank")


def _check_mirrors(definition: dict[str, object]) -> str | None:
    mode, parameter = definition.get("ha-mode"), definition.get("ha-params")
    if mode == "exactly":
        return whole_number(1)(parameter)
    is_names = isinstance(parameter, list) and all(isinstance(name, str) for name in parameter)
    if mode == "nodes" and not (is_names and parameter):
        return f"expected a list of node names, not {parameter!r}"
    return None


@dataclass
class Policy:
    """Raises `ChannelError` when made from invalid parts.

    The pattern is checked where it is given, since a stored one must be restored whatever it is.
    """

    name: str
    pattern: str
    definition: dict[str, object]
    priority: int = 0
    apply_to: str = "all"

    def __post_init__(self) -> None:
        self._refuse("apply-to", one_of(*APPLY_TO)(self.apply_to))
        self._refuse("priority", whole_number(-(1 << 31), 1 << 31)(self.priority))
        if not self.definition:
            self._refuse("definition", "it is empty")
        for key, value in self.definition.items():
            if key in _KEYS:
                self._refuse(key, _KEYS[key](value))
            elif not key.startswith("ha-"):
                self._refuse(key, "it is not a policy setting that this broker supports")
        self._refuse("ha-params", _check_mirrors(self.definition))
        self.regex = StoredPattern(self.pattern)
        self.rank = -self.priority, self.name  # of those that match, the lowest applies

    def _refuse(self, part: str, problem: str | None) -> None:
        if problem is not None:
            raise precondition_failed(f"invalid '{part}' in policy '{self.name}': {problem}")

    @cached_property
    def encoded(self) -> Table:
        """Its pattern and definition, by whose size its memory is estimated."""
        return Table.of({"": self.pattern} | self.definition)

    def covers(self, target: str) -> bool:
        """`target` is "exchanges" or a queue type's."""
        covering = ("all", target) if target == "exchanges" else ("all", "queues", target)
        return self.apply_to in covering


class _Index:
    """Finds the policies that may match a name, without a search by any pattern."""

    def __init__(self, policies: Iterable[Policy]) -> None:
        self._by_prefix: dict[str, list[Policy]] = {}
        self._others: list[tuple[str, Policy]] = []
        for policy in sorted(policies, key=_RANK):
            if policy.regex.is_anchored:
                self._by_prefix.setdefault(policy.regex.required_text, []).append(policy)
            else:
                self._others.append((policy.regex.required_text, policy))
        self._lengths = set(map(len, self._by_prefix))

    def candidates(self, name: str) -> list[Policy]:
        """By rank."""
        found = [policy for text, policy in self._others if text in name]
        count = len(found)
        for length in self._lengths:
            if length <= len(name):
                found += self._by_prefix.get(name[:length], ())
        return found if len(found) == count else sorted(found, key=_RANK)


class PolicyTable:
    """Policies, of which at most one applies to any name."""

    def __init__(self) -> None:
        self.by_name: dict[str, Policy] = {}
        self._index: _Index | None = None

    def copy(self) -> PolicyTable:
        other = PolicyTable()
        other.by_name.update(self.by_name)
        return other

    def put(self, policy: Policy) -> bool:
        """Say whether that is a change."""
        if self.by_name.get(policy.name) == policy:
            return False
        self.by_name[policy.name], self._index = policy, None
        return True

    def remove(self, name: str) -> None:
        self.by_name.pop(name, None)
        self._index = None

    def choosing(self, target: str, name: str, known: Policy | None = None) -> Steps:
        """Return the match with the highest priority, and among equals the first by name.

        `known` is a policy that matches, and needn't be in this table. A step is one search.
        """
        index = self._index = self._index or _Index(self.by_name.values())
        in_doubt: list[Policy] = []
        for policy in index.candidates(name) if name else []:
            if known is not None and known.rank <= policy.rank:
                break
            if policy.covers(target):
                yield None
                matches = policy.regex.search(name)
                if matches:
                    known = policy
                elif matches is None:
                    in_doubt.append(policy)
        if not in_doubt:
            return known
        return _stand_in(in_doubt if known is None else [*in_doubt, known], name)


def _stand_in(candidates: list[Policy], name: str) -> Policy:
    log.warning(
        "cannot tell whether policy '%s' matches '%s'; until its pattern is changed, that gets "
        "the mirrors and dead-lettering of each policy that may apply, and none of their limits",
        *(candidates[0].name, name),
    )
    return _safest_of(candidates)


def _copies(definition: dict[str, object]) -> float:
    mode, parameter = definition.get("ha-mode"), definition.get("ha-params")
    if mode == "all":
        return math.inf
    if mode == "nodes" and isinstance(parameter, list):
        return len(parameter)
    return parameter if mode == "exactly" and isinstance(parameter, int) else 0


def _safest_of(candidates: list[Policy]) -> Policy:
    """Merge the policies that may apply, choosing the values that lose no message or mirror."""
    definitions = [policy.definition for policy in candidates]
    merged = dict(ChainMap(max(definitions, key=_copies), *definitions))
    dead_lettering = next((each for each in definitions if "dead-letter-exchange" in each), None)
    if dead_lettering is not None:  # one policy's key may route nowhere in another's exchange
        merged.pop(_DEAD_LETTER_KEY, None)
        merged |= {key: value for key, value in dead_lettering.items() if key == _DEAD_LETTER_KEY}
    sizes = [each[_GROUP_SIZE] for each in definitions if _GROUP_SIZE in each]
    if sizes:
        merged[_GROUP_SIZE] = max(size for size in sizes if isinstance(size, int))
    if any(each.get("overflow") == "reject-publish" for each in definitions):
        merged["overflow"] = "reject-publish"
    elif "overflow" in merged:
        del merged["overflow"]
    stand_in = copy.copy(candidates[0])
    stand_in.definition = {key: value for key, value in merged.items() if f"x-{key}" not in LIMITS}
    return stand_in
