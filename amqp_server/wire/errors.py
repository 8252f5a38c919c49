"""A client's mistakes, each with the reply code that tells it so."""

from enum import IntEnum

MAX_TEXT_BYTES = 255


class ReplyCode(IntEnum):
    NO_ROUTE = 312
    CONNECTION_FORCED = 320
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    COMMAND_INVALID = 503
    CHANNEL_ERROR = 504
    UNEXPECTED_FRAME = 505
    RESOURCE_ERROR = 506
    NOT_ALLOWED = 530
    NOT_IMPLEMENTED = 540
    INTERNAL_ERROR = 541


class ExpectedError(Exception):
    """A refusal, raised while all state is whole. Any other exception is a bug of ours."""


class AmqpError(ExpectedError):
    """The type says how much closes, the code is for programs, the detail for a person."""

    def __init__(self, code: ReplyCode, detail: str) -> None:
        super().__init__(f"{code.name} - {detail}")
        self.code = code
        self.detail = detail

    @property
    def reply_text(self) -> str:
        """The message, cut on a character boundary to fit a short string."""
        text = str(self).encode(errors="replace")
        if len(text) > MAX_TEXT_BYTES:
            text = text[: MAX_TEXT_BYTES - 3] + b"..."
        return text.decode(errors="ignore")


class ChannelError(AmqpError):
    """Closes the channel."""


class FatalError(AmqpError):
    """Closes the connection."""


def malformed(detail: str) -> FatalError:
    return FatalError(ReplyCode.FRAME_ERROR, detail)


def unexpected(detail: str) -> FatalError:
    return FatalError(ReplyCode.UNEXPECTED_FRAME, detail)


def not_implemented(detail: str) -> FatalError:
    return FatalError(ReplyCode.NOT_IMPLEMENTED, detail)


def not_allowed(detail: str) -> FatalError:
    return FatalError(ReplyCode.NOT_ALLOWED, detail)


def precondition_failed(detail: str) -> ChannelError:
    return ChannelError(ReplyCode.PRECONDITION_FAILED, detail)


def not_found(detail: str) -> ChannelError:
    return ChannelError(ReplyCode.NOT_FOUND, detail)


def access_refused(detail: str) -> ChannelError:
    return ChannelError(ReplyCode.ACCESS_REFUSED, detail)
