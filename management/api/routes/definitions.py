"""Export and import definitions."""

import trio
from starlette.responses import Response

from amqp_server.broker.vhost import VirtualHost
from amqp_server.management.api.call import LARGE_BODY_BYTES, Call, Role, Routes
from amqp_server.management.api.errors import bad_request
from amqp_server.management.api.responses import array_parts, encode, long_response, paced
from amqp_server.management.definitions.export import RABBITMQ_VERSION, VERSIONS, export
from amqp_server.management.definitions.fields import Json
from amqp_server.management.definitions.import_plan import Plan, hash_plain_passwords

routes = Routes(Role.ADMINISTRATOR)


def _only(call: Call) -> VirtualHost | None:
    return call.vhost() if "vhost" in call.path else None


@routes.get("definitions", "definitions/{vhost}")
async def export_definitions(call: Call) -> Response:
    parts = [encode({"rabbit_version": RABBITMQ_VERSION, **VERSIONS})[:-1]]
    for name, items in export(call.broker, _only(call)).items():
        parts += [f',"{name}":', *array_parts(await paced(items, encode))]
    return long_response([*parts, "}"])


@routes.post("definitions", "definitions/{vhost}", max_body_bytes=LARGE_BODY_BYTES)
async def import_definitions(call: Call) -> Json | None:
    document, may_skip = call.body(), call.query.flag("skip_unsupported")
    await trio.to_thread.run_sync(hash_plain_passwords, document)
    plan = Plan(call.broker, document, _only(call))
    if plan.problems and not may_skip:
        count = len(plan.problems)
        reason = f"nothing was imported, because {count} of the definitions can't be honoured"
        raise bad_request(reason, problems=plan.problems)
    await call.node.change(plan.apply)
    skipped = plan.problems + plan.notes
    return {"skipped": skipped} if skipped else None
