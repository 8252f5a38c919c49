"""Write `fixtures/format-N` with this release: PYTHONPATH=tests python -m storage.write_fixture

Once a format is released, its directory stays as it is, for later releases to open.
"""

import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pika

from amqp_server.persistence.recovery import FORMAT_VERSION
from support.amqp import QUORUM, get, publish
from support.api import Api
from support.process import BrokerProcess

FIXTURES = Path(__file__).with_name("fixtures")
_TOPIC = {"x-delayed-type": "topic"}


def _connect(broker):
    channel = pika.BlockingConnection(pika.URLParameters(broker.url)).channel()
    channel.confirm_delivery()
    return channel


def _fill(broker, place):
    """The same things go into the snapshot and into the journal, named for their place."""
    with closing(Api(broker.http_url)) as api:
        api.put("vhosts", place)
        api.put("users", place, password="secret", tags="monitoring")
        api.put("permissions", place, place, configure=".*", write=".*", read=".*")
        api.put("policies", "/", place, pattern=f"^{place}$", definition={"max-length": 3})
    channel = _connect(broker)
    channel.exchange_declare(place, "x-delayed-message", durable=True, arguments=_TOPIC)
    channel.queue_declare(place, durable=True, arguments={"x-max-priority": 2})
    channel.queue_bind(place, place, "key.#")
    for body, priority in (b"acknowledged", 2), (b"low", 0), (b"high", 1):
        properties = {"priority": priority, "headers": {"place": place}}
        publish(channel, "key.a", body, exchange=place, delivery_mode=2, **properties)
    channel.basic_ack(get(channel, place).tag)

    careful, target = f"{place}.quorum", f"{place}.dead"
    arguments = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    arguments |= {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": target}
    channel.queue_declare(careful, durable=True, arguments=QUORUM | arguments)
    publish(channel, careful, b"in the outbox", b"returned once", delivery_mode=2)
    channel.basic_reject(get(channel, careful).tag, requeue=False)
    channel.basic_reject(get(channel, careful).tag)
    channel.queue_declare("deleted", durable=True)
    channel.queue_delete("deleted")

    channel.queue_declare(f"{place}.delayed", durable=True)
    channel.queue_bind(f"{place}.delayed", place, "later")
    publish(channel, "later", b"late", exchange=place, delivery_mode=2, headers={"x-delay": 9000})
    channel.connection.close()


def write_fixture():
    target = FIXTURES / f"format-{FORMAT_VERSION}"
    with tempfile.TemporaryDirectory() as folder:
        broker = BrokerProcess(folder).start()
        try:
            _fill(broker, "snapshot")
            _fill(broker.restart(), "journal")
        finally:
            broker.kill()
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        for pattern in "format", "snapshot", "pages-*", "journal-*":
            for path in broker.data_dir.glob(pattern):
                (target / path.name).write_bytes(_without_padding(path))


def _without_padding(path):
    content = path.read_bytes()
    is_journal = path.name.startswith("journal")
    return content[: len(content.rstrip(b"\0")) + 64] if is_journal else content


if __name__ == "__main__":
    write_fixture()
