"""Check passwords without holding up the turn, and without repeating slow work.

A password that has matched is remembered as a keyed digest that is useless outside this
process, so a storm of reconnects costs one slow hash for each user. Checks take turns by
client address, so a client that keeps failing delays another's first login by one check only.
"""

import hmac
import ipaddress
import secrets
from collections.abc import Callable
from functools import partial

from amqp_server.broker.auth.passwords import SCRYPT, PasswordHash
from amqp_server.broker.auth.users import GUEST, User, Users

# Runs a function in a thread, and hands its result to the callback within a later turn.
Offload = Callable[[Callable[[], bool], Callable[[bool], None]], None]
Outcome = Callable[[User | None], None]
_Attempt = tuple[str, bytes]  # the user's name, and the keyed digest of the password

MAX_WAITING_PER_HOST = 256
_NOBODY = PasswordHash("", SCRYPT)  # takes as long to refuse as a real user does


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Logins:
    def __init__(self, users: Users, offload: Offload) -> None:
        self._users = users
        self._offload = offload
        self._key = secrets.token_bytes(32)
        self._matched: dict[str, tuple[PasswordHash, bytes]] = {}
        self._waiting: dict[str, dict[_Attempt, tuple[bytes, list[Outcome]]]] = {}  # by host
        self._is_checking = False

    def find(self, name: str, host: str) -> User | None:
        """The user of that name, if they may log in from there."""
        return None if name == GUEST and not is_loopback(host) else self._users.by_name.get(name)

    def check(self, name: str, password: bytes, host: str, done: Outcome) -> None:
        """Call `done` with the user or None, now or in a later turn."""
        user, digest = self.find(name, host), hmac.digest(self._key, password, "sha256")
        if user is not None and user.password.algorithm != SCRYPT:
            done(user if user.password.matches(password) else None)
        elif user is not None and self._matched.get(name) == (user.password, digest):
            done(user)
        elif len(self._waiting.get(host, ())) >= MAX_WAITING_PER_HOST:
            done(None)
        else:
            attempts = self._waiting.setdefault(host, {})
            attempts.setdefault((name, digest), (password, []))[1].append(done)
            self._check_next()

    def _check_next(self) -> None:
        if self._is_checking or not self._waiting:
            return
        host, attempts = next(iter(self._waiting.items()))
        attempt, (password, _) = next(iter(attempts.items()))
        user = self.find(attempt[0], host)
        expected = _NOBODY if user is None else user.password
        checked = partial(self._checked, host, attempt, expected)
        if self._matched.get(attempt[0]) == (expected, attempt[1]):
            self._offload(lambda: True, checked)
        else:
            self._offload(partial(expected.matches, password), checked)
        self._is_checking = True

    def _checked(self, host: str, attempt: _Attempt, expected: PasswordHash, match: bool) -> None:
        self._is_checking = False
        attempts = self._waiting.pop(host)
        _, outcomes = attempts.pop(attempt)
        if attempts:
            self._waiting[host] = attempts  # at the back of the line
        user = self.find(attempt[0], host)
        if match and user is not None and user.password == expected:
            self._matched[user.name] = (expected, attempt[1])
        else:
            user = None
        for done in outcomes:
            done(user)
        self._check_next()
