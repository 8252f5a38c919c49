"""The definitions file that a server imports as it starts."""

import logging
from pathlib import Path

from amqp_server.broker.auth.passwords import SHA256, hash_password
from amqp_server.broker.auth.users import FULL_ACCESS, GUEST
from amqp_server.broker.broker import Broker
from amqp_server.broker.restore import INITIALISED
from amqp_server.management.definitions import import_plan
from amqp_server.management.definitions.fields import Fields, Json, parse_object
from amqp_server.server.settings import StartupError
from amqp_server.wire.errors import AmqpError

log = logging.getLogger(__name__)


def _plan_first(broker: Broker, document: Fields) -> import_plan.Plan:
    """A new broker gets the vhost `/` too, and guest unless the file has users of its own.

    They are part of the import, so that a crash or a faulty file leaves neither behind.
    """
    import_plan.require_definitions(document)
    first: Json = {"vhosts": [{"name": "/"}]}
    if not document.items("users"):
        password_hash = hash_password(GUEST.encode(), SHA256).encoded
        first["users"] = [{"name": GUEST, "password_hash": password_hash, "tags": "administrator"}]
        first["permissions"] = [{"user": GUEST, "vhost": "/", **FULL_ACCESS}]
    joined = {name: items + document.items(name) for name, items in first.items()}
    plan = import_plan.plan_at_once(broker, Fields(document.values | joined))
    plan.steps.append(lambda: broker.catalog.define(INITIALISED, None))
    return plan


def plan_file(broker: Broker, path: Path) -> import_plan.Plan:
    """Raises `StartupError` unless all of it can be imported."""
    try:
        document = parse_object(path.read_bytes())
        import_plan.hash_plain_passwords(document)
        is_first = broker.users.is_left_to_import and not broker.users.by_name
        plan = (_plan_first if is_first else import_plan.plan_at_once)(broker, document)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except AmqpError as error:
        raise StartupError(f"cannot import {path}: {error.detail}") from None
    if plan.problems:
        raise StartupError(f"cannot import {path}: {'; '.join(plan.problems)}")
    for note in plan.notes:
        log.info("not imported: %s", note)
    return plan
