"""Export and import definitions."""

from collections.abc import Iterable, Iterator

import trio
from starlette.responses import Response

from amqp_server.broker.vhost import VirtualHost
from amqp_server.management.api.call import LARGE_BODY_BYTES, Call, Role, Routes
from amqp_server.management.api.errors import bad_request
from amqp_server.management.api.responses import array_of, encode, lazy_response
from amqp_server.management.definitions.document import parsing
from amqp_server.management.definitions.export import RABBITMQ_VERSION, VERSIONS, export
from amqp_server.management.definitions.fields import Json
from amqp_server.management.definitions.import_plan import hash_plain_passwords
from amqp_server.management.definitions.importing import import_document

routes = Routes(Role.ADMINISTRATOR)


def _only(call: Call) -> VirtualHost | None:
    return call.vhost() if "vhost" in call.path else None


def _export_parts(sections: dict[str, Iterable[Json | None]]) -> Iterator[str]:
    yield encode({"rabbit_version": RABBITMQ_VERSION, **VERSIONS})[:-1]
    for name, items in sections.items():
        yield f',"{name}":'
        yield from array_of("" if item is None else encode(item) for item in items)
    yield "}"


@routes.get("definitions", "definitions/{vhost}")
async def export_definitions(call: Call) -> Response:
    while not call.broker.catalog.last_import.is_ready:  # or it would show half of that
        await call.node.wait_for(call.broker.catalog.last_import)
    return await lazy_response(_export_parts(export(call.broker, _only(call))))


@routes.post("definitions", "definitions/{vhost}", max_body_bytes=LARGE_BODY_BYTES)
async def import_definitions(call: Call) -> Json | None:
    document = await call.in_steps(parsing(call.raw_body or b"{}"))
    may_skip = call.query.flag("skip_unsupported")
    await trio.to_thread.run_sync(hash_plain_passwords, document)
    plan = await import_document(call.node, document, _only(call), may_skip)
    if plan.problems and not may_skip:
        count = len(plan.problems)
        reason = f"nothing was imported, because {count} of the definitions can't be honoured"
        raise bad_request(reason, problems=plan.problems)
    skipped = plan.problems + plan.notes
    return {"skipped": skipped} if skipped else None
