"""The ways in which a client's connection or channel can end before the client is done."""


class ClientError(Exception):
    """The broker or the network ended the work. The text is for a person."""


class ClosedByBroker(ClientError):
    """The broker closed a channel or, if `channel` is 0, the whole connection."""

    def __init__(self, channel: int, code: int, text: str) -> None:
        super().__init__(f"the broker said {code} {text}")
        self.channel = channel
        self.code = code
        self.text = text


class ProtocolViolation(ClientError):
    """The broker sent what AMQP doesn't allow. The connection is of no more use."""


class ConnectionLost(ClientError):
    """The broker can't be reached, has hung up, or has been silent for too long."""
