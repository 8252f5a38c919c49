"""Which bytes belong to each character class of RabbitMQ's regular expressions.

Erlang matches a name byte by byte, and classifies each byte as a Latin-1 character. These sets
were read off RabbitMQ 4.2 by matching each class against all 256 bytes.
"""

ByteSet = frozenset[int]


def span(first: int, last: int) -> ByteSet:
    return frozenset(range(first, last + 1))


ANY = span(0, 255)
NEWLINE = frozenset(b"\n")
_DIGIT = frozenset(b"0123456789")
_UPPER = span(0x41, 0x5A) | span(0xC0, 0xDE) - {0xD7}
_LOWER = span(0x61, 0x7A) | {0xAA, 0xB5, 0xBA} | span(0xDF, 0xFF) - {0xF7}
_GRAPH = span(0x21, 0x7E) | span(0xA0, 0xFF)
_ALNUM = _UPPER | _LOWER | _DIGIT

# As in [[:alnum:]].
POSIX = {
    "alnum": _ALNUM,
    "alpha": _UPPER | _LOWER,
    "ascii": ANY,  # Erlang makes it of `print` and `cntrl`, which cover all of Latin-1
    "blank": frozenset(b" \t"),
    "cntrl": span(0, 0x1F) | span(0x7F, 0x9F),
    "digit": _DIGIT,
    "graph": _GRAPH,
    "lower": _LOWER,
    "print": _GRAPH | {0x20},
    "punct": _GRAPH - _ALNUM,
    "space": frozenset(b" \t\n\v\f\r"),
    "upper": _UPPER,
    "word": _ALNUM | frozenset(b"_"),
    "xdigit": _DIGIT | frozenset(b"abcdefABCDEF"),
}

# As in \d, and negated as in \D.
ESCAPED = {
    "d": _DIGIT,
    "h": frozenset(b" \t\xa0"),
    "s": POSIX["space"],
    "v": frozenset(b"\n\v\f\r\x85"),
    "w": POSIX["word"],
}
ESCAPED |= {letter.upper(): ANY - members for letter, members in ESCAPED.items()}

_OTHER_CASE = {upper: upper + 32 for upper in _UPPER} | {upper + 32: upper for upper in _UPPER}


def in_both_cases(members: ByteSet) -> ByteSet:
    return members | {_OTHER_CASE.get(byte, byte) for byte in members}
