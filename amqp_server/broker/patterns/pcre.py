"""Rewrite a regular expression from RabbitMQ's dialect, PCRE, to that of the `regex` library.

The two look alike, and differ in many details: `\\Z`, `\\v`, `\\w`, `a{e}`, the reach of `(?i)`. So
nothing is passed through unread. Each character and class is written out as its set of bytes,
each anchor as the lookaround that defines it, and whatever isn't known here is refused.

RabbitMQ matches bytes, so the pattern is held as Latin-1 text: one character for each byte.
"""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby

from amqp_server.broker.patterns.byte_classes import (
    ANY,
    ESCAPED,
    NEWLINE,
    POSIX,
    ByteSet,
    in_both_cases,
    span,
)

MAX_ITEMS = 8192  # characters, classes and groups, with a{3} as three: `regex` unrolls repeats
_MAX_OUTPUT_BYTES = 48 * 1024  # `regex` compiles about a kilobyte in a millisecond
_MAX_DEPTH = 40  # `regex` compiles groups recursively
_MAX_COUNT = 65535

_CONTROLS = {"a": 7, "e": 27, "f": 12, "n": 10, "r": 13, "t": 9}
_NAME = r"[A-Za-z_][A-Za-z0-9_]{0,31}"
_POSIX_CLASS = r"\[([:.=])(\^?)([^\]]{0,32})\1\]"


class Unsupported(Exception):
    """The pattern is invalid, or uses a part of PCRE that is not supported."""


@lru_cache(1024)
def _one_of(members: ByteSet) -> str:
    if not members:
        return "(?:(?!))"
    if len(members) == 1:
        return f"\\x{min(members):02x}"
    numbered = enumerate(sorted(members))
    runs = [[byte for _, byte in run] for _, run in groupby(numbered, lambda x: x[1] - x[0])]
    return "[" + "".join(f"\\x{run[0]:02x}-\\x{run[-1]:02x}" for run in runs) + "]"


_WORD, _END = _one_of(ESCAPED["w"]), r"(?=\n?\Z)"
_ANCHORS = {
    "A": r"\A",
    "Z": _END,
    "z": r"\Z",
    "b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    "B": f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD}))",
}


@dataclass
class _Group:
    """A group that is open, or the whole pattern."""

    opening: str
    flags: set[str]
    number: int = 0  # if it captures
    parts: list[str] = field(default_factory=list)
    items: int = 0
    last_items: int = 0  # of the last part, or 0 if no quantifier may follow it


class _Translator:
    def __init__(self, pattern: str, flags: str) -> None:
        self._pattern = pattern
        self._at = 0
        self._groups = [_Group("", set(flags))]
        self._captures = 0

    def _take(self, syntax: str) -> re.Match[str] | None:
        if match := re.compile(syntax, re.DOTALL | re.ASCII).match(self._pattern, self._at):
            self._at = match.end()
        return match

    def _next(self, lack: str) -> str:
        if self._at == len(self._pattern):
            raise Unsupported(lack)
        self._at += 1
        return self._pattern[self._at - 1]

    def _has(self, flag: str) -> bool:
        return flag in self._groups[-1].flags

    def _add(self, text: str, items: int = 1, may_repeat: bool = True) -> None:
        group = self._groups[-1]
        group.parts.append(text)
        group.items += items
        group.last_items = items if may_repeat else 0
        if group.items > MAX_ITEMS:
            raise Unsupported(f"it has over {MAX_ITEMS} items, counting each repeat")

    def _cased(self, members: ByteSet) -> ByteSet:
        return in_both_cases(members) if self._has("i") else members

    def _add_literal(self, byte: int) -> None:
        self._add(_one_of(self._cased(frozenset([byte]))))

    def translate(self) -> str:
        while self._at < len(self._pattern):
            self._read_item(self._next(""))
        if len(self._groups) > 1:
            raise Unsupported("a '(' is not closed")
        return "".join(self._groups[0].parts)

    def _read_item(self, character: str) -> None:
        match character:
            case "\\":
                self._read_escape()
            case "[":
                self._add(_one_of(self._read_class()))
            case "(":
                self._open_group()
            case ")":
                self._close_group()
            case "|":
                self._add("|", may_repeat=False)
            case ".":
                self._add(_one_of(ANY if self._has("s") else ANY - NEWLINE))
            case "^":
                self._add(r"(?:\A|(?<=\n)(?!\Z))" if self._has("m") else r"\A", may_repeat=False)
            case "$":
                self._add(r"(?=\n|\Z)" if self._has("m") else _END, may_repeat=False)
            case "*" | "+" | "?":
                self._repeat(character, 1)
            case "{":
                self._read_brace()
            case _:
                self._add_literal(ord(character))

    # Quantifiers

    def _read_brace(self) -> None:
        if counts := self._take(r"(\d{1,9})(?:,(\d{0,9}))?\}"):
            least = int(counts[1])
            if not least <= int(counts[2] or least) <= _MAX_COUNT:
                raise Unsupported(f"the counts in '{{{counts[0]}' are out of order or too large")
            self._repeat("{" + counts[0], least)
        elif unclear := self._take(r"[ \t,]*\d[ \t,\d]*\}"):  # text in PCRE 8, a count in PCRE 10
            raise Unsupported(f"'{{{unclear[0]}' is unclear; write a count as {{0,3}}, or use \\{{")
        else:
            self._add_literal(ord("{"))

    def _repeat(self, quantifier: str, least: int) -> None:
        items = self._groups[-1].last_items
        if not items:
            raise Unsupported(f"'{quantifier}' follows nothing that can be repeated")
        if any(group.opening.startswith("(?<") for group in self._groups):
            raise Unsupported(f"'{quantifier}' is not supported in a lookbehind")
        manner = self._take(r"[?+]")
        is_group = self._groups[-1].parts[-1].startswith("(")
        copies = least if is_group else least - 1  # of a group, there is one more for the rest
        self._add(quantifier + (manner[0] if manner else ""), items * max(copies, 0), False)

    # Groups

    def _open_group(self) -> None:
        flags = self._groups[-1].flags
        if self._take(r"\?#[^)]*\)"):  # a comment
            self._groups[-1].last_items = 0
        elif change := self._take(r"\?([ims]*)(?:-([ims]*))?([:)])"):
            flags = (flags | set(change[1])) - set(change[2] or "")
            if change[3] == ":":
                self._groups.append(_Group("(?:", flags))
            else:
                self._groups[-1].flags, self._groups[-1].last_items = flags, 0
        elif kind := self._take(r"\?(?:[=!>]|<[=!])"):
            self._groups.append(_Group("(" + kind[0], flags))
        elif self._take(rf"\?P?<{_NAME}>|\?'{_NAME}'|(?![?*])"):
            self._captures += 1
            self._groups.append(_Group("(", flags, self._captures))
        else:
            raise Unsupported(f"'({self._pattern[self._at : self._at + 2]}' is not supported")
        if len(self._groups) > _MAX_DEPTH:
            raise Unsupported("its groups are nested too deeply")

    def _close_group(self) -> None:
        if len(self._groups) == 1:
            raise Unsupported("a ')' has no '('")
        group = self._groups.pop()
        is_lookaround = group.opening not in ("(", "(?:", "(?>")
        self._add(f"{group.opening}{''.join(group.parts)})", group.items + 1, not is_lookaround)

    def _add_reference(self, number: int) -> None:
        is_closed = number <= self._captures and all(g.number != number for g in self._groups)
        if not is_closed or self._has("i"):
            raise Unsupported(f"'\\{number}' must follow its group, and can't ignore case")
        self._add(f"(?:\\{number})")

    # Escapes and classes

    def _read_escape(self) -> None:
        if quoted := self._take(r"Q(.*?)(?:\\E|\Z)"):
            for character in quoted[1]:
                self._add_literal(ord(character))
        elif anchor := self._take("[AZzbB]"):
            self._add(_ANCHORS[anchor[0]], may_repeat=False)
        elif reference := self._take(r"[1-9](?!\d)"):
            self._add_reference(int(reference[0]))
        elif isinstance(escaped := self._read_escaped(), int):
            self._add_literal(escaped)
        else:
            self._add(_one_of(escaped))

    def _read_escaped(self) -> int | ByteSet:
        """What follows a backslash, and means the same inside a class as outside."""
        if code := self._take(r"x([0-9a-fA-F]{1,2})|x\{0*([0-9a-fA-F]{1,2})\}"):
            return int(code[1] or code[2], 16)
        if code := self._take(r"0[0-7]{0,2}"):
            return int(code[0], 8)
        character = self._next("it ends in a backslash")
        if not (character.isascii() and character.isalnum()):
            return ord(character)
        if character not in _CONTROLS and character not in ESCAPED:
            raise Unsupported(f"'\\{character}' is not supported")
        return _CONTROLS.get(character) or ESCAPED[character]

    def _read_class(self) -> ByteSet:
        self._at -= 1
        if bare := self._take(_POSIX_CLASS):
            raise Unsupported(f"'{bare[0]}' belongs inside a class, as in '[{bare[0]}]'")
        self._at += 1
        is_negated = self._take(r"\^")
        members = self._read_range()  # which may be a ']'
        while not self._take(r"\]"):
            members |= self._read_range()
        return ANY - members if is_negated else members

    def _read_range(self) -> ByteSet:
        first = last = self._read_member()
        if self._take(r"-(?!\])"):
            if not isinstance(first, int) and not self._take("(?=-)"):
                return first | {ord("-")}  # as in [\w-.], where PCRE takes the hyphen as it is
            last = self._read_member()
        elif not isinstance(first, int):
            return first
        if not (isinstance(first, int) and isinstance(last, int) and first <= last):
            raise Unsupported("a range in a class is invalid; write a hyphen as '\\-'")
        return self._cased(span(first, last))

    def _read_member(self) -> int | ByteSet:
        if posix := self._take(_POSIX_CLASS):
            mark, is_negated, name = posix.groups()
            if mark != ":" or name not in POSIX:
                raise Unsupported(f"'{posix[0]}' is not a known class")
            members = POSIX["alpha" if self._has("i") and name in ("lower", "upper") else name]
            return ANY - members if is_negated else members
        character = self._next("a '[' is not closed")
        return self._read_escaped() if character == "\\" else ord(character)


def translate(pattern: bytes, ignore_case: bool = False) -> bytes:
    """Raises `Unsupported`."""
    if len(pattern) > 2 * MAX_ITEMS:
        raise Unsupported(f"it is longer than {2 * MAX_ITEMS} bytes")
    translated = _Translator(pattern.decode("latin-1"), "i" if ignore_case else "").translate()
    if len(translated) > _MAX_OUTPUT_BYTES:
        raise Unsupported("it has too many classes and anchors")
    return translated.encode()
