"""Publish a task that survives a restart of the broker: python send.py orders.new 'some text'"""

import os
import sys

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
if len(sys.argv) != 3:
    sys.exit(__doc__)
key, text = sys.argv[1:]

with pika.BlockingConnection(pika.URLParameters(url)) as connection:
    channel = connection.channel()
    channel.exchange_declare("events", "topic", durable=True)
    channel.queue_declare("orders", durable=True)
    channel.queue_bind("orders", "events", "orders.#")

    # With confirms on, a publish returns once the message is on disk, and raises otherwise.
    channel.confirm_delivery()
    persistent = pika.BasicProperties(delivery_mode=2)
    channel.basic_publish("events", key, text.encode(), persistent, mandatory=True)
    print(f"sent {text}")
