"""What the others are read against: the machine's own noise, and single requests."""

import os
import time

from bystander.client import expect
from bystander.event import MIB, event
from support.load import PERSISTENT, message_frames


@event(1)
def idle(trial, _):
    """Nothing, for 5 s: the machine's noise floor."""
    with trial.measured():
        time.sleep(5)


@event(1)
def first_request(trial, _):
    """The HTTP API gets its first request since the start."""
    trial.restart()
    with trial.measured():
        expect("the user", trial.api.get("whoami")["name"], "guest")


def _one_message(trial, size_mib):
    client, body = trial.client, os.urandom(size_mib * MIB)
    client.declare("q")
    frames = message_frames("q", body, PERSISTENT)
    with trial.measured():
        client.write(frames)
        client.sync()
        _, content = trial.connect().get("q")
    expect("the body is intact", b"".join(content.pieces) == body, True)


@event(16, is_one_message=True)
def large_message(trial, size_mib):
    """One persistent message of N MiB is published and fetched."""
    _one_message(trial, size_mib)


@event(128, is_one_message=True, needs_bytes=6 * MIB)
def largest_message(trial, size_mib):
    """One persistent message of N MiB is published and fetched."""
    _one_message(trial, size_mib)
