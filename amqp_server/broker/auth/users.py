"""Users, with their tags, limits and permissions."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from amqp_server.broker.auth.caller import Caller
from amqp_server.broker.auth.passwords import PasswordHash
from amqp_server.broker.patterns.matching import problem_with
from amqp_server.broker.services import Services
from amqp_server.runtime.chores import Steps
from amqp_server.wire.errors import precondition_failed

log = logging.getLogger(__name__)

GUEST = "guest"
USER_LIMITS = ("max-connections", "max-channels", "max-queues")
VHOST_LIMITS = ("max-connections", "max-queues")
FULL_ACCESS = {"configure": ".*", "write": ".*", "read": ".*"}

# A regular expression for each of "configure", "write" and "read"; for topics, the last two.
Patterns = dict[str, str]


def is_at_limit(limits: dict[str, int], name: str, count: int) -> bool:
    """A limit that is absent or negative is none."""
    return 0 <= limits.get(name, -1) <= count


@dataclass(eq=False)
class User:
    name: str
    password: PasswordHash
    tags: list[str]
    limits: dict[str, int] = field(default_factory=dict)
    permissions: dict[str, Patterns] = field(default_factory=dict)  # by virtual host
    topic_permissions: dict[str, dict[str, Patterns]] = field(default_factory=dict)  # then exchange
    sessions: dict[Caller, None] = field(default_factory=dict)
    channel_count: int = 0


class Users:
    def __init__(self, services: Services) -> None:
        self.by_name: dict[str, User] = {}
        self.queue_counts: Counter[str] = Counter()
        self.is_left_to_import = False  # to give a new broker its first users
        self._services = services

    def put(self, name: str, password: PasswordHash, tags: list[str]) -> User:
        """Add a user, or change one's password and tags."""
        user = self.by_name.setdefault(name, User(name, password, tags))
        user.password, user.tags = password, tags
        self.save(user)
        return user

    def delete(self, user: User) -> None:
        del self.by_name[user.name]
        user.permissions.clear()
        self._services.catalog.undefine(["user", user.name])
        self._services.version += 1
        if user.sessions:
            self._services.catalog.spread(_evicting(user), False)

    def set_permissions(self, user: User, vhost: str, patterns: Patterns | None) -> None:
        """With None, the user loses the virtual host."""
        _assign(user.permissions, vhost, patterns)
        self.save(user)

    def set_topic_permissions(
        self, user: User, vhost: str, exchange: str, patterns: Patterns | None
    ) -> None:
        by_exchange = dict(user.topic_permissions.get(vhost, {}))
        _assign(by_exchange, exchange, patterns)
        user.topic_permissions[vhost] = by_exchange
        if not by_exchange:
            del user.topic_permissions[vhost]
        self.save(user)

    def forgetting_vhost(self, vhost: str) -> Steps:
        for name in list(self.by_name):
            user = self.by_name.get(name)
            if user and (vhost in user.permissions or vhost in user.topic_permissions):
                user.topic_permissions.pop(vhost, None)
                self.set_permissions(user, vhost, None)
            yield None

    def count_queue(self, creator: str, change: int) -> None:
        self.queue_counts[creator] += change
        if not self.queue_counts[creator]:
            del self.queue_counts[creator]

    def save(self, user: User) -> None:
        """Call this after changing a user."""
        definition = {
            "password": [user.password.encoded, user.password.algorithm],
            "tags": user.tags,
            "limits": user.limits,
            "permissions": user.permissions,
            "topic_permissions": user.topic_permissions,
        }
        self._services.catalog.define(["user", user.name], definition)
        self._services.version += 1

    def restore(self, name: str, definition: dict[str, Any]) -> None:
        user = self.by_name.setdefault(name, User(name, PasswordHash(), []))
        vars(user).update(definition, password=PasswordHash(*definition["password"]))
        _log_refused_patterns(user)


def _evicting(user: User) -> Steps:
    for session in list(user.sessions):
        session.evict(f"user '{user.name}' is deleted")
        yield None


def _log_refused_patterns(user: User) -> None:
    """An earlier release may have stored patterns that this one refuses."""
    topics = user.topic_permissions.items()
    in_topics = [(vhost, each) for vhost, by_exchange in topics for each in by_exchange.values()]
    for vhost, patterns in [*user.permissions.items(), *in_topics]:
        for right, pattern in patterns.items():
            if problem := problem_with(pattern):
                log.warning(
                    "a %s permission of user '%s' in vhost '%s' permits nothing until it is set "
                    "again: %s",
                    *(right, user.name, vhost, problem),
                )


def _assign(table: dict[str, Patterns], key: str, patterns: Patterns | None) -> None:
    if patterns is None:
        table.pop(key, None)
        return
    for pattern in patterns.values():
        if problem := problem_with(pattern):
            raise precondition_failed(problem)
    table[key] = dict(patterns)
