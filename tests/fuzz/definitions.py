"""A definitions file is refused with a reason, or applies, exports and survives a restart."""

import json

from fuzz.bench import Bench

from amqp_server.management.definitions.export import export
from amqp_server.management.definitions.fields import parse_object
from amqp_server.management.definitions.import_plan import plan_at_once
from amqp_server.wire.errors import AmqpError


def _exported(bench):
    sections = export(bench.broker, None).items()
    return {
        name: sorted(json.dumps(i, sort_keys=True) for i in items if i) for name, items in sections
    }


def check(data):
    bench = Bench()
    try:
        plan = plan_at_once(bench.broker, parse_object(data))
    except AmqpError:
        return
    plan.apply()
    assert _exported(bench.restarted()) == _exported(bench)


_IN = {"vhost": "v"}
_RIGHTS = {"user": "u", "write": ".*", "read": "^a"} | _IN
_BINDING = {"source": "x", "destination": "q", "destination_type": "queue", "routing_key": "a.*"}
_POLICY = {"name": "p", "pattern": "^q", "apply-to": "all", "priority": 1}
DOCUMENT = {
    "vhosts": [{"name": "v", "metadata": {"tags": ["t"], "default_queue_type": "classic"}}],
    "users": [
        {"name": "u", "password_hash": "", "tags": ["management"], "limits": {"max-channels": 2}}
    ],
    "permissions": [_RIGHTS | {"configure": ""}],
    "topic_permissions": [_RIGHTS | {"exchange": "x"}],
    "parameters": [
        {"component": "vhost-limits", "name": "limits", "value": {"max-queues": 2}} | _IN
    ],
    "policies": [_POLICY | {"definition": {"max-length": 5, "dead-letter-exchange": "x"}} | _IN],
    "exchanges": [{"name": "x", "type": "topic", "durable": True, "arguments": {"a": [1]}} | _IN],
    "queues": [{"name": "q", "durable": True, "arguments": {"x-message-ttl": 10}} | _IN],
    "bindings": [_BINDING | {"arguments": {"b": {"c": 1.5}}} | _IN],
}
SEEDS = [json.dumps(DOCUMENT).encode()]
