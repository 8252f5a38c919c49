"""Refusals, with RabbitMQ's statuses and JSON."""

from amqp_server.wire.errors import AmqpError, ExpectedError, ReplyCode

CUT_OFF = "this node is cut off from etcd and from part of the cluster"


class Refusal(ExpectedError):
    def __init__(self, status: int, error: str, reason: str, **more: object) -> None:
        super().__init__(reason)
        self.status = status
        self.body = {"error": error, "reason": reason, **more}


def bad_request(reason: str, **more: object) -> Refusal:
    return Refusal(400, "bad_request", reason, **more)


def not_authorised(reason: str) -> Refusal:
    """RabbitMQ says 401 to a user who lacks a right, as it does to a stranger."""
    return Refusal(401, "not_authorised", reason)


def not_found(reason: str = "Not Found") -> Refusal:
    return Refusal(404, "Object Not Found", reason)


def unavailable(reason: str) -> Refusal:
    return Refusal(503, "unavailable", reason)


def from_amqp(error: AmqpError) -> Refusal:
    kinds = {
        ReplyCode.ACCESS_REFUSED: not_authorised,
        ReplyCode.NOT_FOUND: not_found,
        ReplyCode.RESOURCE_ERROR: unavailable,
    }
    return kinds[error.code](error.detail) if error.code in kinds else bad_request(error.detail)
