"""Parts of a definitions file."""


def names(count, prefix="q"):
    return [f"{prefix}{number}" for number in range(count)]


def queues(queue_names, arguments=None, vhost="/"):
    common = {"vhost": vhost, "durable": True, "arguments": arguments or {}}
    return [common | {"name": name} for name in queue_names]


def exchange(name, kind):
    return {"vhost": "/", "name": name, "type": kind, "durable": True}


def binding(source, queue, key="", vhost="/"):
    ends = {"source": source, "destination": queue, "destination_type": "queue"}
    return ends | {"vhost": vhost, "routing_key": key}


def bindings(source, queue_names, vhost="/"):
    return [binding(source, name, name, vhost) for name in queue_names]


def policy(name, pattern, definition):
    common = {"vhost": "/", "apply-to": "queues"}
    return common | {"name": name, "pattern": pattern, "definition": definition}


def permission(user, vhost="/"):
    return {"user": user, "vhost": vhost, "configure": ".*", "write": ".*", "read": ".*"}


def dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}
