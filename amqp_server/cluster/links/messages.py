"""What nodes say to each other: msgpack lists that start with one of these kinds.

A link delivers in order or breaks. All that was agreed on a link ends with it.
"""

from typing import Final

PROTOCOL_VERSION: Final = 4

STATUS: Final = 1  # applied, seen, clock_ms, echo_ms, alarms
ASK: Final = 2  # call, topic, payload
ANSWER: Final = 3  # call, value, reply code or 0, detail
PLACEMENT: Final = 4  # queue id, placement
DIRECT_REPLY: Final = 5  # vhost, key, address, header, body
LINKS: Final = 6  # the disks that the sender has a link to
CLOCK: Final = 7  # call, whether the sender's clock is set; the answer is a clock's id and time

# From a queue's leader to a mirror, and back. Each starts with the queue's id.
START: Final = 10  # session, placement, what the leader has seen
INVENTORY: Final = 11  # session, inventory
RECORDS: Final = 12  # session, index, total bytes, is complete, records
HOLDING: Final = 13  # session, index, total bytes, is complete
SPARE: Final = 14  # "I have a copy that may not be needed"
DISCARD: Final = 15  # epoch, what the leader has seen
OFFER: Final = 16  # call, the records of messages that the leader hasn't seen
ROLL_CALL: Final = 17  # call; to any node, which answers whether it has consumers of the queue
COMPARE: Final = 18  # epoch, what the leader has seen; the copy offers the rest, and stays

# From a node whose clients use a queue to its leader, and back. Each starts with an attachment.
ATTACH: Final = 20  # queue id
ATTACHED: Final = 21
DETACHED: Final = 22  # whether the publishes not yet answered are known not to have arrived
PUBLISH: Final = 23  # address, header, body, notes, insists, may repeat
RECEIPT: Final = 24  # verdict, count
REQUEST: Final = 25  # call, name, arguments
DELIVER: Final = 26  # consumer, seq, redelivered, address, header, body
PASSED: Final = 27  # consumer, how many deliveries have gone on to the client
LIMITS: Final = 28  # consumer, prefetch, channel, shared prefetch
CANCEL: Final = 29  # consumer
SETTLE: Final = 30  # seq, how
DETACH: Final = 31
