"""A node whose way to etcd loses a request, falls silent, or answers with an error page."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from pika.exceptions import NackError

from support.amqp import channel_error, drain_bodies, publish
from support.cluster import Cluster
from support.operating import PATIENCE_S, connect
from support.relay import Relay
from support.waiting import wait_until

ERROR_PAGE = b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 7\r\n\r\n<html>\n"


def test_a_publish_that_misses_a_queue_whose_deletion_is_undone_fails(tmp_path):
    with closing(Cluster(tmp_path)) as cluster, closing(Relay(cluster.etcd.url)) as relay:
        cluster.etcd.url = relay.url
        [node] = cluster.start(1)
        channel = connect(node)
        channel.queue_declare("orders", durable=True)
        publish(channel, "orders", b"before")
        in_transaction = connect(node).connection.channel()
        in_transaction.tx_select()
        relay.is_hungry = True
        with ThreadPoolExecutor() as pool:
            deleting = pool.submit(connect(node).queue_delete, "orders")
            assert relay.has_swallowed.wait(PATIENCE_S)
            publish(in_transaction, "orders", b"committed later")
            with pytest.raises(NackError):
                publish(channel, "orders", b"meanwhile")
            with channel_error(506, "may or may not"):
                deleting.result()
        with channel_error(406, "outdated definitions"):
            in_transaction.tx_commit()
        publish(channel, "orders", b"after")
        assert drain_bodies(channel, "orders") == [b"before", b"after"]


def test_a_transaction_that_was_routed_without_a_new_binding_fails(tmp_path):
    with closing(Cluster(tmp_path)) as cluster, closing(Relay(cluster.etcd.url)) as relay:
        [informed] = cluster.start(1)
        cluster.etcd.url = relay.url
        [behind] = cluster.start(1)
        binder, channel = connect(informed), connect(behind).connection.channel()
        binder.queue_declare("orders")
        channel.tx_select()
        relay.answer = b""
        binder.queue_bind("orders", "amq.direct", "new")
        publish(channel, "new", b"sent after the bind-ok", exchange="amq.direct")
        channel.basic_qos()
        relay.answer = None
        wait_until(lambda: "etcd can be used again" in behind.log, PATIENCE_S)
        with channel_error(406, "outdated definitions"):
            channel.tx_commit()


def test_a_node_outlasts_error_pages_and_moves_on_from_a_silent_endpoint(tmp_path):
    with (
        closing(Cluster(tmp_path)) as cluster,
        closing(Relay(cluster.etcd.url)) as first,
        closing(Relay(cluster.etcd.url)) as second,
    ):
        cluster.etcd.url = f"{first.url},{second.url}"
        [node] = cluster.start(1)
        first.answer = second.answer = ERROR_PAGE
        wait_until(lambda: "must wait: " in node.log and "status 502" in node.log, PATIENCE_S)
        first.answer, second.answer = b"", None
        wait_until(lambda: "etcd can be used again" in node.log, PATIENCE_S)
        assert connect(node).queue_declare("orders").method.queue == "orders"
