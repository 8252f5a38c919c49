"""Tags, virtual hosts and permissions, on every endpoint that is served: a new one is included."""

import re
from collections import defaultdict

import pytest

from amqp_server.management.api.app import ENDPOINTS

pytestmark = pytest.mark.difference("includes endpoints that RabbitMQ lacks")

REQUESTS = [(endpoint.method, path) for endpoint in ENDPOINTS for path in endpoint.paths]
# Enough for any request to get as far as its permissions.
BODY = {
    "type": "direct",
    "routing_key": "",
    "payload": "",
    "to": "q",
    "count": 1,
    "ackmode": "ack_requeue_true",
    "pattern": "",
    "definition": {"max-length": 1},
}

FOR_ADMINISTRATORS = (
    r"\w+ /api/(users|user-limits|(topic-)?permissions|definitions|parameters)\b.*",
    r"GET /api/vhosts/.*permissions",
    r"(PUT|POST|DELETE) /api/(vhosts|vhost-limits|nodes)/.*",
    r"POST /api/queues/.*/contents",
)
FOR_MONITORING = (r"GET /(api/nodes|metrics)\b.*",)
FOR_POLICYMAKERS = (r"\w+ /api/policies/.*/\{name\}",)
NEED_A_PERMISSION = (
    r"(PUT|DELETE) /api/(queues|exchanges|subscriptions)/.*",
    r"(POST|DELETE) /api/bindings/.*",
    r"\w+ .*/(publish|get|peek|move|redrive|tail)",
)


def matching(*patterns):
    return {each for each in REQUESTS if re.fullmatch("|".join(patterns), " ".join(each))}


@pytest.fixture
def refused(api, vhost):
    """The requests that a client gets 401 for, when all that they name in `vhost` exists."""
    api.put("queues", vhost, "q", durable=True)
    api.put("exchanges", vhost, "e", type="topic")
    for kind, name in ("q", "q"), ("e", "e"):
        api.post("bindings", vhost, "e", "e", kind, name, routing_key="k")
    names = defaultdict(lambda: "absent", vhost=vhost, queue="q", exchange="e", source="e", key="k")

    def is_refused(client, method, path):
        url = client.client.base_url.copy_with(path=path.format_map(names))
        with client.client.stream(method, url, json=BODY) as response:
            return response.status_code == 401

    return lambda client: {each for each in REQUESTS if is_refused(client, *each)}


def test_a_user_without_tags_is_refused_everything(refused, api_as, vhost):
    assert refused(api_as("", vhost)) == set(REQUESTS)


def test_a_user_is_refused_everything_in_anothers_virtual_host(refused, api_as):
    expected = matching(r".*\{vhost\}.*", *FOR_ADMINISTRATORS, *FOR_MONITORING)
    assert refused(api_as("policymaker")) == expected


def test_seeing_a_virtual_host_gives_no_right_to_its_messages(refused, api_as, vhost):
    always = *NEED_A_PERMISSION, *FOR_ADMINISTRATORS, *FOR_POLICYMAKERS
    assert refused(api_as("monitoring")) == matching(*always)
    assert refused(api_as("management", vhost, "")) == matching(*always, *FOR_MONITORING)
