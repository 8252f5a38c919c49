"""Count which of a channel's published messages the broker has yet to confirm."""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.client.errors import ProtocolViolation


class ConfirmWindow:
    """The publisher adds to `sent`. Confirms may come in any order, and may overlap."""

    def __init__(self) -> None:
        self.sent = 0
        self._floor = 0  # all up to this tag are confirmed
        self._above: set[int] = set()  # and so are these

    def unconfirmed(self) -> int:
        return self.sent - self._floor - len(self._above)

    def confirm(self, tag: int, multiple: bool) -> int:
        """Note an ack or a nack. Returns how many messages it covers that none covered before."""
        if tag > self.sent:
            raise ProtocolViolation("the broker confirmed a message that was never sent")
        before = self.unconfirmed()
        if tag == self._floor + 1 or (multiple and tag > self._floor):
            self._floor = tag
            if multiple and self._above:
                self._above = {other for other in self._above if other > tag}
        elif tag > self._floor:
            self._above.add(tag)
        while self._above and self._floor + 1 in self._above:
            self._floor += 1
            self._above.remove(self._floor)
        return before - self.unconfirmed()
