"""A pattern that gives no answer permits nothing, and costs no message or mirror."""

from contextlib import closing

import pytest

from amqp_server.broker.policies import Policy
from amqp_server.broker.restore import restore_broker
from amqp_server.persistence.checkpoint import close_store
from amqp_server.persistence.disk import Directory
from amqp_server.persistence.recovery import open_store
from support.amqp import channel_error, drain_bodies, numbered, publish
from support.api import Api
from support.operating import connect

SLOW, NAME = "^(a|aa)+$", "a" * 80 + "!"
ONLY_PYTHONS = r"^\u0061"


@pytest.fixture
def broker(start_broker):
    return start_broker()


@pytest.fixture
def api(broker):
    with closing(Api(broker.http_url)) as api:
        yield api


def test_a_slow_permission_refuses(broker, api):
    api.put("permissions", "/", "guest", configure=SLOW + "|!", write="", read="")
    with channel_error(403):
        connect(broker).queue_declare(NAME)
    assert "takes too long" in broker.log


def test_a_slow_policy_keeps_mirrors_and_lets_no_other_drop_messages(broker, api):
    careful = {"ha-mode": "all", "dead-letter-exchange": "dead", "message-ttl": 0}
    api.put("policies", "/", "careful", pattern=SLOW + "|!", priority=1, definition=careful)
    rest = {"max-length": 1, "ha-mode": "exactly", "ha-params": 1, "dead-letter-routing-key": "k"}
    api.put("policies", "/", "rest", pattern="", definition=rest)
    channel = connect(broker)
    channel.queue_declare(NAME)
    publish(channel, NAME, *numbered(3))
    assert drain_bodies(channel, NAME) == numbered(3)
    in_effect = api.get("queues", "/", NAME)["effective_policy_definition"]
    assert (in_effect["ha-mode"], in_effect["dead-letter-exchange"]) == ("all", "dead")
    assert "dead-letter-routing-key" not in in_effect
    assert f"cannot tell whether policy 'careful' matches '{NAME}'" in broker.log


def store_patterns_as_the_first_release_could(folder):
    with closing(Directory(folder)) as directory:
        store = open_store(directory)
        old = restore_broker(store, 0)
        guest = old.users.by_name["guest"]
        guest.permissions["/"]["configure"] = ONLY_PYTHONS
        old.users.save(guest)
        old.vhosts["/"].set_policy(Policy("old", ONLY_PYTHONS, {"ha-mode": "all"}, priority=1))
        close_store(store)


def test_stored_patterns_that_are_now_refused_fail_safe_until_replaced(broker, api):
    channel = connect(broker)
    channel.queue_declare("audit", durable=True)
    publish(channel, "audit", *numbered(3), delivery_mode=2)
    api.put("policies", "/", "old", pattern="^a", priority=1, definition={"ha-mode": "all"})
    api.put("policies", "/", "rest", pattern="", definition={"max-length": 1})
    broker.stop()
    store_patterns_as_the_first_release_could(broker.data_dir)
    broker.start()
    assert "policy 'old' in vhost '/' needs a new pattern" in broker.log
    assert "a configure permission of user 'guest' in vhost '/' permits nothing" in broker.log
    assert drain_bodies(connect(broker), "audit") == numbered(3)
    assert api.get("queues", "/", "audit")["effective_policy_definition"] == {"ha-mode": "all"}
    with channel_error(403):
        connect(broker).queue_declare("another")
    api.put("permissions", "/", "guest", configure="^a", write="", read="")
    connect(broker).queue_declare("another")
