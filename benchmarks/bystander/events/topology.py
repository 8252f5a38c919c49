"""Very many queues, bindings and policies."""

import json

from pika import spec

from bystander.client import expect, messages, until
from bystander.definitions import (
    binding,
    bindings,
    exchange,
    names,
    permission,
    policy,
    queues,
)
from bystander.event import BINDING_BYTES, QUEUE_BYTES, event
from support.raw import method_frame

_BOUND_QUEUE_BYTES = QUEUE_BYTES + BINDING_BYTES
_POLICIES = 100


def _bound_queues(count, vhost="/"):
    queue_names = names(count)
    return {
        "queues": queues(queue_names, vhost=vhost),
        "bindings": bindings("amq.topic", queue_names, vhost),
    }


def _expect_queues(trial, count):
    expect("queues beside the bystander's", trial.total("queues") - 1, count)


def _wait_until_gone(trial, queue_names):
    """Counting all queues is work too, so that starts only when the last has gone."""
    until(lambda: trial.api.request("GET", "queues", "/", queue_names[-1]).status_code == 404)
    until(lambda: trial.total("queues") == 1)


def _import(trial, **definitions):
    body, headers = json.dumps(definitions), {"content-type": "application/json"}
    with trial.measured():
        response = trial.api.client.post("definitions", content=body, headers=headers)
    assert response.is_success, response.text


def _fetch(trial, count, path):
    trial.define(**_bound_queues(count))
    with trial.measured():
        response = trial.api.client.get(trial.api.client.base_url.join(path))
    assert response.is_success, response.text
    return response


@event(5000, needs_bytes=_BOUND_QUEUE_BYTES * 4 // 3)  # one connection gets 3/4 of the quota
def declares(trial, count):
    """One client declares and binds N durable queues without waiting."""
    methods = [spec.Queue.Declare(queue=name, durable=True, nowait=True) for name in names(count)]
    methods += [spec.Queue.Bind(0, name, "amq.topic", name, True) for name in names(count)]
    frames = [method_frame(method) for method in methods]
    with trial.measured():
        trial.client.write_all(frames)
        trial.client.sync()
    _expect_queues(trial, count)


@event(5000, needs_bytes=_BOUND_QUEUE_BYTES)
def import_definitions(trial, count):
    """N queues and as many bindings are imported."""
    _import(trial, **_bound_queues(count))
    _expect_queues(trial, count)
    trial.client.fill(f"q{count - 1}", 1, exchange="amq.topic")
    trial.client.expect_count(f"q{count - 1}", 1)


@event(5000, needs_bytes=_BOUND_QUEUE_BYTES)
def export_definitions(trial, count):
    """N queues and as many bindings are exported."""
    found = _fetch(trial, count, "definitions").json()
    expect("queues", sum(each["durable"] for each in found["queues"]), count)
    expect("bindings", len(found["bindings"]), count)


@event(5000, needs_bytes=_BOUND_QUEUE_BYTES)
def list_queues(trial, count):
    """N queues are listed, with all their fields."""
    expect("queues beside the bystander's", len(_fetch(trial, count, "queues").json()) - 1, count)


@event(5000, needs_bytes=_BOUND_QUEUE_BYTES)
def metrics(trial, count):
    """The metrics of N queues are scraped."""
    found = _fetch(trial, count, "/metrics").text.count("\nrabbitmq_queue_messages_ready{")
    expect("queues beside the bystander's", found - 1, count)


@event(1000, needs_bytes=QUEUE_BYTES)
def import_policies(trial, count):
    """100 policies are imported over N queues."""
    trial.define(queues=queues(f"group{n % _POLICIES}.{n}" for n in range(count)))
    groups = names(_POLICIES, "group")
    _import(trial, policies=[policy(each, rf"^{each}\.", {"max-length": 10}) for each in groups])
    found = trial.api.client.get("queues", params={"columns": "name,policy"}).json()
    matched = sum(each.get("policy") == each["name"].split(".")[0] for each in found)
    expect("queues with their policy", matched, count)


@event(150, needs_bytes=QUEUE_BYTES)
def backtracking_policy(trial, count):
    """N queues are imported, on whose names a policy's pattern backtracks without end.

    The policy comes first, since one that is known to do so is refused.
    """
    queue_names = names(count, "a" * 80 + "!")
    trial.define(policies=[policy("slow", "^(a|aa)+$", {"max-length": 1})])
    _import(trial, queues=queues(queue_names))
    trial.client.fill(queue_names[-1], 2)
    trial.client.expect_count(queue_names[-1], 2)


@event(20_000, needs_bytes=BINDING_BYTES)
def delete_exchange(trial, count):
    """A topic exchange with N bindings is deleted."""
    bound = [binding("wide", f"q{number % 100}", f"{number}.*") for number in range(count)]
    trial.define(exchanges=[exchange("wide", "topic")], queues=queues(names(100)), bindings=bound)
    with trial.measured():
        trial.client.call(spec.Exchange.Delete(exchange="wide"), spec.Exchange.DeleteOk)
    expect("bindings", trial.api.get("definitions")["bindings"], [])


@event(5000, needs_bytes=_BOUND_QUEUE_BYTES)
def delete_vhost(trial, count):
    """A virtual host with N bound queues, and a message in each, is deleted."""
    permissions = [permission("guest", "old")]
    trial.define(vhosts=[{"name": "old"}], permissions=permissions, **_bound_queues(count, "old"))
    client = trial.connect("old")
    client.write_all(frames for name in names(count) for frames in messages(name, [0]))
    client.sync()
    with trial.measured():
        trial.api.delete("vhosts", "old")
    _expect_queues(trial, 0)


@event(5000, needs_bytes=QUEUE_BYTES * 4 // 3)
def exclusive_queues(trial, count):
    """A connection with N exclusive queues closes."""
    owner, queue_names = trial.connect(), names(count)
    methods = (spec.Queue.Declare(queue=name, exclusive=True, nowait=True) for name in queue_names)
    owner.write_all(map(method_frame, methods))
    owner.sync()
    with trial.measured():
        owner.call(spec.Connection.Close(200, "", 0, 0), spec.Connection.CloseOk, 0)
        _wait_until_gone(trial, queue_names)


@event(5000, needs_bytes=QUEUE_BYTES)
def expiring_queues(trial, count):
    """A policy makes N queues expire together."""
    trial.define(queues=queues(names(count)))
    with trial.measured():
        trial.define(policies=[policy("brief", "^q", {"expires": 1000})])
        _wait_until_gone(trial, names(count))


@event(25_000, needs_bytes=QUEUE_BYTES)
def restored_queues(trial, count):
    """N queues that were restored at the start are deleted."""
    trial.define(queues=queues(names(count)))
    trial.restart()
    frames = [method_frame(spec.Queue.Delete(queue=name, nowait=True)) for name in names(count)]
    with trial.measured():
        trial.client.write_all(frames)
        trial.client.sync()
    _expect_queues(trial, 0)
    trial.remark(f"{trial.result.before_mib:,.0f} MiB before")
