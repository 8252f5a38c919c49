"""What one user may do in one virtual host. Changes to permissions count at once."""

# Compiled with mypyc.

from __future__ import annotations

import re

from amqp_server.broker.auth.users import User
from amqp_server.broker.patterns.matching import is_found
from amqp_server.wire.errors import access_refused, precondition_failed


def _matches(pattern: str, name: str) -> bool:
    """As in RabbitMQ, a pattern may match anywhere in the name, and an empty one permits none.

    A pattern that gives no answer permits nothing either.
    """
    return is_found(pattern or "^$", name) is True


class Access:
    def __init__(self, user: User, vhost: str) -> None:
        self._user = user
        self._vhost = vhost

    def allows(self, right: str, name: str) -> bool:
        patterns = self._user.permissions.get(self._vhost)
        return patterns is not None and _matches(patterns[right], name)

    def require(self, right: str, kind: str, name: str) -> None:
        """`right` is "configure", "write" or "read"; `kind` is "queue" or "exchange"."""
        name = name or "amq.default"
        if not self.allows(right, name):
            raise access_refused(self._refusal(right, f"{kind} '{name}'"))

    def restricts_topics(self, exchange: str) -> bool:
        return exchange in self._user.topic_permissions.get(self._vhost, {})

    def allows_topic(self, right: str, exchange: str, key: str) -> bool:
        if not self.restricts_topics(exchange):
            return True
        pattern = self._user.topic_permissions[self._vhost][exchange][right]
        pattern = pattern.replace("{username}", re.escape(self._user.name))
        return _matches(pattern.replace("{vhost}", re.escape(self._vhost)), key)

    def require_topic(self, right: str, exchange: str, key: str) -> None:
        if not self.allows_topic(right, exchange, key):
            raise access_refused(self._refusal(right, f"topic '{key}' in exchange '{exchange}'"))

    def require_identity(self, user_id: str) -> None:
        if user_id != self._user.name and "impersonator" not in self._user.tags:
            raise precondition_failed(
                f"user_id property set to '{user_id}' but authenticated user was "
                f"'{self._user.name}'"
            )

    def _refusal(self, right: str, subject: str) -> str:
        place = f"{subject} in vhost '{self._vhost}'"
        return f"{right} access to {place} refused for user '{self._user.name}'"
