"""Running totals, named as in RabbitMQ's `message_stats`."""

# Compiled with mypyc.

from __future__ import annotations


class Counters:
    """A queue, a channel and a virtual host each have one, and count what applies to them."""

    def __init__(self) -> None:
        self.publish = 0
        self.confirm = 0
        self.return_unroutable = 0
        self.drop_unroutable = 0
        self.deliver = 0
        self.deliver_no_ack = 0
        self.get = 0
        self.get_no_ack = 0
        self.get_empty = 0
        self.redeliver = 0
        self.ack = 0

    def count_delivery(self, pulled: bool, no_ack: bool, redelivered: bool) -> None:
        if pulled:
            if no_ack:
                self.get_no_ack += 1
            else:
                self.get += 1
        elif no_ack:
            self.deliver_no_ack += 1
        else:
            self.deliver += 1
        if redelivered:
            self.redeliver += 1

    def count_unroutable(self, is_returned: bool) -> None:
        if is_returned:
            self.return_unroutable += 1
        else:
            self.drop_unroutable += 1

    def totals(self) -> dict[str, int]:
        return {
            "publish": self.publish,
            "confirm": self.confirm,
            "return_unroutable": self.return_unroutable,
            "drop_unroutable": self.drop_unroutable,
            "deliver": self.deliver,
            "deliver_no_ack": self.deliver_no_ack,
            "get": self.get,
            "get_no_ack": self.get_no_ack,
            "get_empty": self.get_empty,
            "deliver_get": self.deliver + self.deliver_no_ack + self.get + self.get_no_ack,
            "redeliver": self.redeliver,
            "ack": self.ack,
        }
