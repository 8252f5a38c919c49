"""Measures that go through stock client libraries, which are slower than either broker."""

import asyncio
import subprocess
import sys
import uuid
from contextlib import contextmanager
from functools import partial
from itertools import islice

import aio_pika
import celery
import pika

from harness.measuring import repeat

BATCH = 100
BODY = b"." * 256


@contextmanager
def open_channel(broker):
    with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        yield connection.channel()


def _private_queue(channel):
    return channel.queue_declare("", exclusive=True).method.queue


def pika_stream(broker, seconds, body=BODY, batch=BATCH, confirmed=False):
    with open_channel(broker) as sender, open_channel(broker) as receiver:
        queue = receiver.queue_declare(str(uuid.uuid4()), durable=True, auto_delete=True)
        name, properties = queue.method.queue, pika.BasicProperties(delivery_mode=1 + confirmed)
        if confirmed:
            sender.confirm_delivery()
        receiver.basic_qos(prefetch_count=BATCH)
        deliveries = receiver.consume(name)

        def step():
            for _ in range(batch):
                sender.basic_publish("", name, body, properties)
            for method, _, received in islice(deliveries, batch):
                assert received == body
                receiver.basic_ack(method.delivery_tag)
            return batch

        step()
        return repeat(broker, seconds, step)


def basic_get(broker, seconds):
    with open_channel(broker) as channel:
        queue = _private_queue(channel)

        def step():
            for _ in range(BATCH):
                channel.basic_publish("", queue, BODY)
            for _ in range(BATCH):
                method, _, body = channel.basic_get(queue)
                assert body == BODY
                channel.basic_ack(method.delivery_tag)
            return BATCH

        return repeat(broker, seconds, step)


def rpc(broker, seconds, direct):
    with open_channel(broker) as caller, open_channel(broker) as server:
        service, requests, replies = _private_queue(server), [], []
        reply_to = "amq.rabbitmq.reply-to" if direct else _private_queue(caller)
        server.basic_consume(service, lambda *delivery: requests.append(delivery), auto_ack=True)
        caller.basic_consume(reply_to, lambda *delivery: replies.append(delivery), auto_ack=True)

        def take(channel, arrived):
            while not arrived:
                channel.connection.process_data_events(None)
            return arrived.pop()[2:]

        def step():
            caller.basic_publish("", service, BODY, pika.BasicProperties(reply_to=reply_to))
            properties, body = take(server, requests)
            server.basic_publish("", properties.reply_to, body)
            assert take(caller, replies)[1] == BODY
            return 1

        return repeat(broker, seconds, step, "calls/s")


def churn(broker, seconds):
    """Connect, publish one message and close."""
    with open_channel(broker) as receiver:
        queue = _private_queue(receiver)
        deliveries = receiver.consume(queue, auto_ack=True)

        def step():
            with open_channel(broker) as channel:
                channel.basic_publish("", queue, BODY)
            assert next(deliveries)[2] == BODY
            return 1

        return repeat(broker, seconds, step, "connections/s")


def declares(broker, seconds, durable):
    """Declare a queue, bind it and delete it."""
    with open_channel(broker) as channel:

        def step():
            name = str(uuid.uuid4())
            channel.queue_declare(name, durable=durable, exclusive=not durable)
            channel.queue_bind(name, "amq.topic", f"{name}.*")
            channel.queue_delete(name)
            return 1

        return repeat(broker, seconds, step, "queues/s")


def binds(broker, seconds):
    with open_channel(broker) as channel:
        name = channel.queue_declare(str(uuid.uuid4()), durable=True).method.queue

        def step():
            channel.queue_bind(name, "amq.topic", f"{uuid.uuid4()}.*")
            return 1

        sample = repeat(broker, seconds, step, "bindings/s")
        channel.queue_delete(name)
        return sample


def aio_pika_stream(broker, seconds):
    """With confirms, as is its default."""

    async def subscribe(connection):
        channel = await connection.channel()
        await channel.set_qos(BATCH)
        queue, inbox = await channel.declare_queue(exclusive=True), asyncio.Queue()
        await queue.consume(inbox.put)
        return channel.default_exchange, queue.name, inbox

    async def step(exchange, name, inbox):
        await asyncio.gather(
            *(exchange.publish(aio_pika.Message(BODY), name) for _ in range(BATCH))
        )
        for _ in range(BATCH):
            message = await inbox.get()
            assert message.body == BODY
            await message.ack()
        return BATCH

    with asyncio.Runner() as runner:
        connection = runner.run(aio_pika.connect(broker.url))
        try:
            subscription = runner.run(subscribe(connection))
            return repeat(broker, seconds, lambda: runner.run(step(*subscription)))
        finally:
            runner.run(connection.close())


def celery_tasks(broker, seconds, delivery_mode=2):
    """A worker process runs a built-in task that returns its argument."""
    url = broker.url.removesuffix("/%2F")
    command = [sys.executable, "-m", "celery", "--broker", url, "--result-backend", "rpc://"]
    command += ["worker", "--pool", "solo", "--without-mingle", "--without-gossip"]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as worker,
        celery.Celery(broker=url, backend="rpc://", set_as_current=False) as app,
    ):
        send = partial(app.send_task, "celery.accumulate", delivery_mode=delivery_mode)

        def step(batch=20):
            results = [send([n]) for n in range(batch)]
            assert [result.get(60) for result in results] == [[n] for n in range(batch)]
            return batch

        try:
            step(1)
            return repeat(broker, seconds, step, "tasks/s")
        finally:
            worker.kill()
            app.backend.result_consumer.stop()
