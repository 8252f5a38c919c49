"""The states of a channel, and all the ways in which they change.

A channel *waits* for a sync or another node before some replies, for its output to drain before a
get, and for the next turn once its connection has used up this one. Its later frames are held
meanwhile, and other channels go on.

It is *blocked* when a publish meets an alarm. That is a wait too, but consumers must go on
draining their queues, so acks overtake the held publishes. They never overtake any other method,
nor anything in a transaction.

It is *closing* from our channel.close to the client's close-ok, and discards other frames.
"""

# Compiled with mypyc.

from typing import Final

RUNNING: Final = 0
CLOSING: Final = 1
CLOSED: Final = 2
# Frames are held in WAITING and in all the states after it.
WAITING: Final = 3
BLOCKED: Final = 4  # acks pass
BLOCKED_IN_ORDER: Final = 5  # nothing passes
CLOSING_WAITING: Final = 6

# Each event maps the state before it to the state after it. It leaves other states as they are.
Event = dict[int, int]

WAIT: Final[Event] = {RUNNING: WAITING, CLOSING: CLOSING_WAITING}
RESUME: Final[Event] = {
    WAITING: RUNNING,
    BLOCKED: RUNNING,
    BLOCKED_IN_ORDER: RUNNING,
    CLOSING_WAITING: CLOSING,
}
BLOCK: Final[Event] = {RUNNING: BLOCKED}
KEEP_ORDER: Final[Event] = {BLOCKED: BLOCKED_IN_ORDER}
UNBLOCK: Final[Event] = {BLOCKED: WAITING, BLOCKED_IN_ORDER: WAITING}
CLOSE: Final[Event] = {RUNNING: CLOSING, WAITING: CLOSING_WAITING}  # ours, after UNBLOCK
END: Final[Event] = dict.fromkeys(range(CLOSING_WAITING + 1), CLOSED)
