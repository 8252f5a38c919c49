"""A new broker or cluster gets `guest` only if nothing else gives it a user."""

import json
from contextlib import closing

import pytest

from support.api import Api
from support.cluster import Cluster
from support.process import BrokerProcess

JOBS = {"queues": [{"name": "jobs", "vhost": "/"}]}
OWN_USERS = JOBS | {"users": [{"name": "admin", "password": "secret", "tags": "administrator"}]}


@pytest.fixture(params=["single", "cluster"])
def broker(request, tmp_path):
    """A node on a new directory, not started yet."""
    if request.param == "cluster":
        with closing(Cluster(tmp_path)) as cluster:
            yield cluster.add()
    else:
        broker = BrokerProcess(tmp_path)
        yield broker
        broker.kill()


@pytest.fixture
def start_with(broker, tmp_path):
    usual, path = list(broker.options), tmp_path / "definitions.json"

    def start(document, *options):
        path.write_text(json.dumps(document))
        broker.options = [*usual, *options, *(["--definitions", str(path)] if document else [])]
        broker.start()

    return start


def users(broker, login="admin:secret"):
    with closing(Api(broker.http_url.replace("guest:guest", login))) as api:
        assert api.get("queues", "/", "jobs")["durable"]
        return {user["name"] for user in api.get("users")}


def test_a_file_with_users_brings_no_guest_then_or_later(broker, start_with):
    start_with(OWN_USERS)
    assert users(broker) == {"admin"}
    broker.kill()
    start_with(None)
    assert users(broker) == {"admin"}


def test_a_failed_first_import_leaves_no_guest_behind(broker, start_with):
    with pytest.raises(RuntimeError, match="section 'user': it is unknown"):
        start_with(JOBS | {"user": OWN_USERS["users"]})
    start_with(OWN_USERS)
    assert users(broker) == {"admin"}


def test_a_file_without_users_brings_guest_only_once(broker, start_with):
    start_with(JOBS)
    assert users(broker, "guest:guest") == {"guest"}
    with closing(Api(broker.http_url)) as api:
        api.delete("users", "guest")
        broker.kill()
        start_with(JOBS)
        assert api.request("GET", "whoami").status_code == 401


def test_a_default_user_comes_beside_those_of_the_file(broker, start_with):
    start_with(OWN_USERS, "--default-user", "root", "--default-password", "other")
    assert users(broker, "root:other") == {"admin", "root"}
