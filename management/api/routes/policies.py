"""Policies."""

from collections.abc import Callable
from typing import TypeVar

from starlette.responses import Response

from amqp_server.broker.policies import Policy
from amqp_server.broker.quota import cost_bytes
from amqp_server.broker.vhost import VirtualHost
from amqp_server.management.api.call import Call, Role, Routes, find, stored
from amqp_server.management.api.errors import bad_request, not_authorised
from amqp_server.management.api.pacing import for_each
from amqp_server.management.api.responses import list_rows
from amqp_server.management.definitions.export import policies_json
from amqp_server.management.definitions.fields import Json
from amqp_server.management.definitions.parse import read_policy, trying_pattern
from amqp_server.runtime.future import Future

Result = TypeVar("Result")

routes = Routes(Role.POLICYMAKER)


def _own_vhost(call: Call) -> VirtualHost:
    """The path's virtual host, if the user is an administrator or has permissions in it."""
    vhost = call.vhost()
    if vhost.name not in call.user.permissions and not Role.ADMINISTRATOR.includes(call.user):
        raise not_authorised("User not authorised to access virtual host")
    return vhost


def _cost_bytes(policy: Policy) -> int:
    return cost_bytes("policy", policy.name, policy.encoded)


def _require_room(vhost: VirtualHost, policy: Policy) -> None:
    """Refuse a policy that would take the virtual host's policies over their memory limit.

    Policies always stay in memory. Replacing one with another that is no larger is always allowed.
    """
    limit_bytes = vhost.broker.quota.limit_bytes // 16
    costs = {name: _cost_bytes(each) for name, each in vhost.policies.items()}
    used_bytes, more_bytes = sum(costs.values()), _cost_bytes(policy) - costs.get(policy.name, 0)
    if more_bytes > max(0, limit_bytes - used_bytes):
        raise bad_request(
            f"no room for this policy: it needs {more_bytes} bytes, and the virtual host's "
            f"policies take {used_bytes} of the {limit_bytes} allowed"
        )


@routes.get("policies", "policies/{vhost}", role=Role.MANAGEMENT)
async def list_policies(call: Call) -> Response:
    return await list_rows(call, policies_json(call.vhosts()))


@routes.get("policies/{vhost}/{name}")
def get_policy(call: Call) -> Json:
    return find({row["name"]: row for row in policies_json([call.vhost()])}, call.path["name"])


@routes.put("policies/{vhost}/{name}")
async def put_policy(call: Call) -> Response:
    vhost, policy = _own_vhost(call), read_policy(call.body(name=call.path["name"]))
    await call.in_steps(trying_pattern(policy, vhost))
    await for_each(list(vhost.policies.values()), _cost_bytes)  # the first time is slow

    def put(vhost: VirtualHost) -> Response:
        _require_room(vhost, policy)
        existed = policy.name in vhost.policies
        vhost.set_policy(policy)
        return stored(existed)

    return await _change_policies(call, put)


@routes.delete("policies/{vhost}/{name}")
async def delete_policy(call: Call) -> None:
    name = call.path["name"]
    await _change_policies(call, lambda vhost: vhost.delete_policy(find(vhost.policies, name).name))


async def _change_policies(call: Call, change: Callable[[VirtualHost], Result]) -> Result:
    """Returns once the change is safe, and in force on every queue and exchange."""

    def action() -> tuple[Result, Future]:
        vhost = _own_vhost(call)
        vhost.catalog.require_no_import()
        return change(vhost), vhost.policy_updates.in_force()

    result, in_force = await call.change(action)
    await call.node.wait_for(in_force)
    return result
