"""Users and their limits."""

import trio
from starlette.responses import Response

from amqp_server.broker.auth.users import USER_LIMITS, User
from amqp_server.management.api.call import Call, Role, Routes, find, stored
from amqp_server.management.api.responses import in_order, listing
from amqp_server.management.definitions.export import user_json
from amqp_server.management.definitions.fields import Json
from amqp_server.management.definitions.parse import hash_plain_password, read_limits, read_password

routes = Routes(Role.ADMINISTRATOR)

_hashing = trio.CapacityLimiter(1)  # each hash takes a core and 8 MiB


def _user(call: Call) -> User:
    return find(call.broker.users.by_name, call.path["user"])


@routes.get("whoami", role=Role.MANAGEMENT)
def whoami(call: Call) -> Json:
    return {"name": call.user.name, "tags": call.user.tags, "is_internal_user": True}


@routes.get("users")
async def list_users(call: Call) -> Response:
    return await listing(call, in_order(call.broker.users.by_name), user_json)


@routes.get("users/without-permissions")
async def list_users_without_permissions(call: Call) -> Response:
    users = [user for user in in_order(call.broker.users.by_name) if not user.permissions]
    return await listing(call, users, user_json)


@routes.post("users/bulk-delete")
def delete_users(call: Call) -> None:
    for name in call.body().words("users"):
        if user := call.broker.users.by_name.get(name):
            call.broker.users.delete(user)


@routes.get("users/{user}")
def get_user(call: Call) -> Json:
    return user_json(_user(call))


@routes.put("users/{user}")
async def put_user(call: Call) -> Response:
    """A password or tags that are left out stay as they are."""
    item, users = call.body(name=call.path["user"]), call.broker.users
    await trio.to_thread.run_sync(hash_plain_password, item, limiter=_hashing)
    current = users.by_name.get(item.name())
    tags = current.tags if current and "tags" not in item else item.words("tags")
    await call.change(lambda: users.put(item.name(), read_password(item, call.broker), tags))
    return stored(current is not None)


@routes.delete("users/{user}")
def delete_user(call: Call) -> None:
    call.broker.users.delete(_user(call))


@routes.get("user-limits", "user-limits/{user}")
def list_limits(call: Call) -> list[Json]:
    users = [_user(call)] if "user" in call.path else in_order(call.broker.users.by_name)
    return [{"user": user.name, "value": user.limits} for user in users if user.limits]


@routes.put("user-limits/{user}/{limit}")
def put_limit(call: Call) -> None:
    user, limit = _user(call), {call.path["limit"]: call.body().number("value")}
    user.limits = user.limits | read_limits(limit, USER_LIMITS)
    call.broker.users.save(user)


@routes.delete("user-limits/{user}/{limit}")
def delete_limit(call: Call) -> None:
    user = _user(call)
    user.limits = {name: n for name, n in user.limits.items() if name != call.path["limit"]}
    call.broker.users.save(user)
