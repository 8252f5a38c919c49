"""Permissions and topic permissions."""

from collections.abc import Callable, Iterable

from starlette.responses import Response

from amqp_server.broker.auth.users import FULL_ACCESS, User
from amqp_server.management.api.call import Call, Role, Routes, find, stored
from amqp_server.management.api.errors import bad_request, not_found
from amqp_server.management.api.responses import in_order
from amqp_server.management.definitions.export import permissions_json, topic_permissions_json
from amqp_server.management.definitions.fields import Json
from amqp_server.management.definitions.parse import read_patterns

routes = Routes(Role.ADMINISTRATOR)


def _select(call: Call, describe: Callable[[Iterable[User]], list[Json]]) -> list[Json]:
    """The permission rows, limited to the user, virtual host and exchange that the path names."""
    by_name, vhosts = call.broker.users.by_name, {vhost.name for vhost in call.vhosts()}
    users = [find(by_name, call.path["user"])] if "user" in call.path else in_order(by_name)
    rows = [row for row in describe(users) if row["vhost"] in vhosts]
    return [row for row in rows if call.path.get("exchange") in (None, row.get("exchange"))]


def _some(rows: list[Json]) -> list[Json]:
    if not rows:
        raise not_found()
    return rows


def _grantee(call: Call) -> tuple[User, str]:
    user = call.broker.users.by_name.get(call.path["user"])
    if user is None or call.path["vhost"] not in call.broker.vhosts:
        raise bad_request("vhost_or_user_not_found")
    return user, call.path["vhost"]


@routes.get("permissions", "users/{user}/permissions", "vhosts/{vhost}/permissions")
def list_permissions(call: Call) -> list[Json]:
    return _select(call, permissions_json)


@routes.get("permissions/{vhost}/{user}")
def get_permissions(call: Call) -> Json:
    return _some(_select(call, permissions_json))[0]


@routes.put("permissions/{vhost}/{user}")
def put_permissions(call: Call) -> Response:
    user, vhost = _grantee(call)
    existed = vhost in user.permissions
    call.broker.users.set_permissions(user, vhost, read_patterns(call.body(), *FULL_ACCESS))
    return stored(existed)


@routes.delete("permissions/{vhost}/{user}")
def delete_permissions(call: Call) -> None:
    _some(_select(call, permissions_json))
    call.broker.users.set_permissions(*_grantee(call), None)


@routes.get(
    "topic-permissions", "users/{user}/topic-permissions", "vhosts/{vhost}/topic-permissions"
)
def list_topic_permissions(call: Call) -> list[Json]:
    return _select(call, topic_permissions_json)


@routes.get("topic-permissions/{vhost}/{user}")
def get_topic_permissions(call: Call) -> list[Json]:
    return _some(_select(call, topic_permissions_json))


@routes.put("topic-permissions/{vhost}/{user}")
def put_topic_permissions(call: Call) -> Response:
    (user, vhost), body = _grantee(call), call.body()
    existed, patterns = vhost in user.topic_permissions, read_patterns(body, "write", "read")
    call.broker.users.set_topic_permissions(user, vhost, body.short("exchange"), patterns)
    return stored(existed)


@routes.delete("topic-permissions/{vhost}/{user}", "topic-permissions/{vhost}/{user}/{exchange}")
def delete_topic_permissions(call: Call) -> None:
    for row in _some(_select(call, topic_permissions_json)):
        call.broker.users.set_topic_permissions(*_grantee(call), row["exchange"], None)
