"""Policies."""

from starlette.responses import Response

from amqp_server.broker.policies import Policy
from amqp_server.broker.quota import cost_bytes
from amqp_server.broker.vhost import VirtualHost
from amqp_server.management.api.call import Call, Role, Routes, find, stored
from amqp_server.management.api.errors import bad_request, not_authorised
from amqp_server.management.api.responses import list_rows
from amqp_server.management.definitions.export import policies_json
from amqp_server.management.definitions.fields import Json
from amqp_server.management.definitions.parse import read_policy
from amqp_server.wire.tables import Table

routes = Routes(Role.POLICYMAKER)


def _own_vhost(call: Call) -> VirtualHost:
    """The path's virtual host, if the user is an administrator or has permissions in it."""
    vhost = call.vhost()
    if vhost.name not in call.user.permissions and not Role.ADMINISTRATOR.includes(call.user):
        raise not_authorised("User not authorised to access virtual host")
    return vhost


def _cost_bytes(policy: Policy) -> int:
    return cost_bytes("policy", policy.name, Table.of({"": policy.pattern} | policy.definition))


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
def put_policy(call: Call) -> Response:
    vhost = _own_vhost(call)
    policy = read_policy(call.body(name=call.path["name"]), vhost)
    _require_room(vhost, policy)
    existed = policy.name in vhost.policies
    vhost.set_policy(policy)
    return stored(existed)


@routes.delete("policies/{vhost}/{name}")
def delete_policy(call: Call) -> None:
    vhost = _own_vhost(call)
    vhost.delete_policy(find(vhost.policies, call.path["name"]).name)
