"""For a message that matched nothing: how near each binding came, and why it missed."""

from difflib import SequenceMatcher
from itertools import takewhile

from amqp_server.broker.inspect.tap import KeyFilter
from amqp_server.exchanges.headers import Conditions, facts_of
from amqp_server.wire.tables import to_bytes

Values = dict[str, object]


class Misses:
    """Judges binding keys and arguments for one message, at an exchange of one type."""

    def __init__(self, exchange_type: str, key: str, headers: Values) -> None:
        self._type = exchange_type
        self._key = key
        self._headers = headers
        self._facts = facts_of(headers)
        self._matcher = SequenceMatcher(b=key.lower(), autojunk=False)

    def nearness(self, binding_key: str, arguments: Values) -> float:
        """Greater is nearer."""
        if self._type == "headers":
            unmet = self._unmet(arguments)
            return -sum(0.9 if name in self._headers else 1 for name in unmet)
        self._matcher.set_seq1(binding_key.lower())
        return self._matcher.ratio()

    def reason(self, binding_key: str, arguments: Values) -> str:
        if self._type == "headers":
            reasons = [self._header_reason(name, arguments) for name in self._unmet(arguments)]
            return "; ".join(reasons) or "x-match is any, and there is no header to match"
        if binding_key.lower() == self._key.lower():
            return "upper and lower case differ"
        if binding_key.strip() == self._key.strip():
            return "one of the keys has white space at an end"
        if self._type == "topic":
            return _topic_reason(binding_key, self._key)
        if KeyFilter(to_bytes(binding_key)).matches(to_bytes(self._key)):
            return "* and # are wildcards only in a topic exchange"
        return "the key must be exactly that"

    def _unmet(self, arguments: Values) -> list[str]:
        return [fact[0] for fact in Conditions(arguments).facts if fact not in self._facts]

    def _header_reason(self, name: str, arguments: Values) -> str:
        if name not in self._headers:
            return f"header '{name}' is missing"
        return f"header '{name}' is {self._headers[name]!r}, not {arguments[name]!r}"


def _topic_reason(pattern: str, key: str) -> str:
    """Find how much of the pattern the key does begin with, and blame the word after that."""
    wanted, words = (text.split(".") if text else [] for text in (pattern, key))

    def begins_with(count: int) -> bool:
        return KeyFilter(to_bytes(".".join([*wanted[:count], "#"]))).matches(to_bytes(key))

    at = len(list(takewhile(begins_with, range(1, len(wanted) + 1))))
    if at == len(wanted):
        if "#" in wanted:
            return "the key goes on after the pattern's end"
        return f"the key has too many words: {len(words)}, not {at}"
    if wanted[at] == "*" or ("#" not in wanted[:at] and at == len(words)):
        return f"the key has too few words: none is left for '{wanted[at]}'"
    if "#" in wanted[:at]:
        return f"no word '{wanted[at]}' follows '{'.'.join(wanted[:at])}'"
    return f"word {at + 1} is '{words[at]}', not '{wanted[at]}'"
