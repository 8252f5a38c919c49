"""Escape text from clients, so that it can't control a terminal or forge a log line."""


def printable(text: str) -> str:
    """`text`, with control and other invisible characters spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
