"""Policies: settings for every queue or exchange whose name matches a pattern."""

import copy
import math
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass

from amqp_server.broker.arguments import (
    APPLY_TO,
    ARGUMENTS,
    LIMITS,
    Check,
    one_of,
    short_text,
    whole_number,
)
from amqp_server.broker.patterns.matching import is_found
from amqp_server.runtime.log_limit import limited_log
from amqp_server.wire.errors import precondition_failed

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

    def _refuse(self, part: str, problem: str | None) -> None:
        if problem is not None:
            raise precondition_failed(f"invalid '{part}' in policy '{self.name}': {problem}")

    def matches(self, target: str, name: str) -> bool | None:
        """`target` is "exchanges" or a queue type's. None if the pattern gives no answer."""
        covering = ("all", target) if target == "exchanges" else ("all", "queues", target)
        return self.apply_to in covering and is_found(self.pattern, name)


def choose_policy(policies: Iterable[Policy], target: str, name: str) -> Policy | None:
    """The match with the highest priority, and among equals the first by name."""
    if not name:
        return None
    candidates: list[Policy] = []
    for policy in sorted(policies, key=lambda policy: (-policy.priority, policy.name)):
        matches = policy.matches(target, name)
        if matches and not candidates:
            return policy
        if matches is not False:
            candidates.append(policy)
        if matches:
            break
    if not candidates:
        return None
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
