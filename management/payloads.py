"""A message's body, from the API's view of it, as text that is safe for a terminal."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from amqp_server.management.text import printable

_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s{}\[\],:"]+')
_MAX_INDENT = 20


def _text(message: Mapping[str, Any]) -> str:
    payload: str = message["payload"]
    if message["payload_encoding"] == "base64":
        return base64.b64decode(payload).decode(errors="backslashreplace")
    return payload


def _ending(message: Mapping[str, Any]) -> str:
    return f"… ({message['payload_bytes']:,} bytes in all)" if message["truncated"] else ""


def _pretty(text: str) -> str:
    """Indent `text` if it is JSON.

    Only white space changes, because parsing and dumping would alter numbers and repeated keys.
    """
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    parts, depth = [], 0
    for token in _JSON_TOKEN.findall(text):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        new_line = "\n" + "  " * min(depth, _MAX_INDENT)
        if token in ("{", "[", ","):
            parts.append(token + new_line)
        elif token in ("}", "]"):
            parts.append(new_line + token)
        else:
            parts.append(": " if token == ":" else token)
    return "".join(parts)


def payload_line(message: Mapping[str, Any]) -> str:
    return printable(_text(message)) + _ending(message)


def payload_lines(message: Mapping[str, Any]) -> list[str]:
    """The body as lines, with JSON pretty-printed."""
    return [printable(line) for line in (_pretty(_text(message)) + _ending(message)).split("\n")]
