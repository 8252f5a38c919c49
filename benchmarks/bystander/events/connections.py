"""Thousands of connections come or go."""

import time

from pika import spec

from amqp_server.broker.auth.passwords import hash_password
from bystander.client import expect, until
from bystander.definitions import names, permission
from bystander.event import CONNECTION_BYTES, QUEUE_BYTES, event
from support.raw import HEARTBEAT, frame, method_frame

_OTHERS = 2  # the bystander and the trial's client
_WAVES = 5
_USERS = 10
_HEARTBEAT_S = 10


def _wait_until_gone(trial):
    until(lambda: trial.total("connections") == _OTHERS)


@event(5000, needs_bytes=CONNECTION_BYTES, is_connections=True)
def connection_waves(trial, count):
    """Five waves of N connections come and go, with no pause."""
    crowd = trial.crowd()
    with trial.measured():
        for _ in range(_WAVES):
            crowd.join(count)
            crowd.leave()
        _wait_until_gone(trial)


@event(1000, needs_bytes=CONNECTION_BYTES, is_connections=True)
def killed_connections(trial, count):
    """N connections are reset at once."""
    crowd = trial.crowd()
    crowd.join(count)
    with trial.measured():
        crowd.close()
        _wait_until_gone(trial)


@event(1000, needs_bytes=CONNECTION_BYTES, is_connections=True)
def logins(trial, count):
    """N clients log in, as ten users whose scrypt passwords have not been checked before."""
    user_names, hashed = names(_USERS, "user"), hash_password(b"secret")
    common = {"password_hash": hashed.encoded, "hashing_algorithm": hashed.algorithm, "tags": []}
    users = [common | {"name": name} for name in user_names]
    trial.define(users=users, permissions=[permission(name) for name in user_names])
    with trial.measured():
        trial.crowd().join(count, [(name, "secret") for name in user_names])
        expect("connections", trial.total("connections") - _OTHERS, count)


@event(1000, needs_bytes=CONNECTION_BYTES + QUEUE_BYTES, is_connections=True)
def crowd_declares(trial, count):
    """N clients each declare a queue of their own at once, and then all close."""
    crowd = trial.crowd()
    crowd.join(count)
    with trial.measured():
        crowd.send(method_frame(spec.Queue.Declare(queue="", exclusive=True)))
        crowd.expect(b"amq.gen-")
        crowd.leave()
        _wait_until_gone(trial)


@event(1000, needs_bytes=CONNECTION_BYTES, is_connections=True)
def heartbeats(trial, count):
    """N clients that came together send and get heartbeats, and then all time out."""
    crowd, heartbeat = trial.crowd(_HEARTBEAT_S), frame(HEARTBEAT, 0, b"")
    crowd.join(count)
    with trial.measured():
        crowd.send(heartbeat)
        crowd.expect(heartbeat)
        time.sleep(2 * _HEARTBEAT_S)  # asking the API all the time would be an event of its own
        _wait_until_gone(trial)
