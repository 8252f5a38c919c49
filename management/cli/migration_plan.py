"""Choose which of a source's definitions `migrate` sends, so that it undoes nothing done here.

Nothing records an earlier run. A virtual host counts as migrated if this broker has any of the
source's things in it. A user or rule that such a host lacks may have been deleted here on purpose,
so it is left out. Queues, exchanges and bindings are added, because the messages need them.
"""

import json

from amqp_server.broker.auth.users import GUEST
from amqp_server.management.cli.output import Item

# For each section: what an item is called, and the fields that tell one item from another.
_SECTIONS = {
    "vhosts": ("vhost '{name}'", ["name"]),
    "users": ("user '{name}'", ["name"]),
    "permissions": ("the permissions of '{user}' in vhost '{vhost}'", ["vhost", "user"]),
    "topic_permissions": (
        "the permissions of '{user}' on exchange '{exchange}' in vhost '{vhost}'",
        ["vhost", "user", "exchange"],
    ),
    "parameters": ("{component} '{name}' in vhost '{vhost}'", ["vhost", "component", "name"]),
    "policies": ("policy '{name}' in vhost '{vhost}'", ["vhost", "name"]),
    "exchanges": ("exchange '{name}' in vhost '{vhost}'", ["vhost", "name"]),
    "queues": ("queue '{name}' in vhost '{vhost}'", ["vhost", "name"]),
    "bindings": (
        "the binding '{routing_key}' from '{source}' to '{destination}' in vhost '{vhost}'",
        ["vhost", "source", "destination", "destination_type", "routing_key", "arguments"],
    ),
}
_TOPOLOGY = ("exchanges", "queues", "bindings")  # an import never changes one that exists
_SETTINGS = (
    *("password_hash", "limits", "configure", "write", "read", "value"),
    *("pattern", "apply-to", "definition", "priority", "description"),
)


def _key(section: str, item: Item) -> str:
    values = [item.get(field) or None for field in _SECTIONS[section][1]]
    return json.dumps([section, *values], sort_keys=True)


def _settings(item: Item) -> list[object]:
    """The values that an import would set, normalised so that any two brokers' can be compared."""
    item = (item.get("metadata") or {}) | item
    tags = item.get("tags") or []
    tags = sorted(tags.split(",") if isinstance(tags, str) else tags)
    queue_type = item.get("default_queue_type")
    queue_type = "classic" if queue_type in (None, "", "undefined") else queue_type
    return [tags, queue_type, *(item.get(field) or None for field in _SETTINGS)]


def _user_of(section: str, item: Item) -> str | None:
    return item.get("name" if section == "users" else "user")


class MigrationPlan:
    """`document` is what to import. `notes` say how that differs from the source, and why."""

    def __init__(self, source: Item, here: Item, login: str, overwrite: bool) -> None:
        self.notes: list[str] = []
        self.has_held_back = False  # something that `overwrite` would send
        self._source = source
        self._login = login
        self._overwrite = overwrite
        self._here = {_key(name, item): item for name in _SECTIONS for item in here.get(name, [])}
        self._has_guest = any(user["name"] == GUEST for user in here["users"])
        self._migrated = {
            item["vhost"]
            for section in ("permissions", "parameters", "policies", *_TOPOLOGY)
            for item in source.get(section, [])
            if _key(section, item) in self._here and item.get("user") not in (login, GUEST)
        }
        self.document = source | {
            section: [item for item in source[section] if self._sends(section, item)]
            for section in _SECTIONS
            if section in source
        }

    def _sends(self, section: str, item: Item) -> bool:
        label, current = _SECTIONS[section][0].format_map(item), self._here.get(_key(section, item))
        user = _user_of(section, item)
        if user == GUEST and not self._has_guest:
            if section == "users":
                self.notes.append(f"Left out user '{GUEST}', whom this broker doesn't have.")
            return False
        if section == "users" and user == self._login:  # or we could be locked out half way
            self.notes.append(f"User '{user}' keeps the password and tags that it has here.")
            return False
        if current is None:
            return self._adds(section, item, label)
        is_default_vhost = section == "vhosts" and item["name"] == "/"
        is_untouched = "/" not in self._migrated and not any(_settings(current))
        if section in _TOPOLOGY or (is_default_vhost and is_untouched):
            return True
        if _settings(item) == _settings(current):
            return False
        return self._if_overwriting(f"Replacing {label}.", f"Kept {label}: it differs here.")

    def _adds(self, section: str, item: Item, label: str) -> bool:
        if not (self._migrated and self._vhosts_of(section, item) <= self._migrated):
            if section in ("vhosts", "users", "policies"):
                self.notes.append(f"Adding {label}.")
            return True
        if section in _TOPOLOGY:
            if not item.get("name", "").startswith("amq."):  # which an import leaves out
                self.notes.append(f"Adding {label}.")
            return True
        doubt = f"Left out {label}: it may have been deleted here."
        return self._if_overwriting(f"Adding {label}.", doubt)

    def _vhosts_of(self, section: str, item: Item) -> set[str]:
        if section == "users":
            permissions = self._source.get("permissions", [])
            return {each["vhost"] for each in permissions if each["user"] == item["name"]}
        return {item["name" if section == "vhosts" else "vhost"]}

    def _if_overwriting(self, if_so: str, if_not: str) -> bool:
        self.notes.append(if_so if self._overwrite else if_not)
        self.has_held_back |= not self._overwrite
        return self._overwrite
