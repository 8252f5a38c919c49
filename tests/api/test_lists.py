"""Paging, filtering, sorting and columns."""

import asyncio

import pytest
from flower.utils.broker import Broker as FlowerBroker


@pytest.fixture
def ask(api, vhost):
    for name in "b-2", "a-1", "c-3", "B-4":
        api.put("queues", vhost, name, durable=True, arguments={"x-max-length": int(name[-1])})
    return lambda **query: api.client.get(f"queues/{vhost}", params=query)


def names(page):
    return [queue["name"] for queue in page.json()["items"]]


def test_a_page_says_where_it_is(ask):
    page = ask(page=2, page_size=3, columns="name", sort="name").json()
    counts = {"total_count": 4, "filtered_count": 4, "item_count": 1, "page_count": 2}
    assert page == counts | {"page": 2, "page_size": 3, "items": [{"name": "c-3"}]}


@pytest.mark.parametrize("query", [{"page": 0}, {"page": 9}, {"page": 1, "page_size": 501}])
def test_an_impossible_page_is_a_bad_request(ask, query):
    assert ask(**query).status_code == 400


def test_names_are_filtered_by_text_or_by_regular_expression(ask):
    assert sorted(names(ask(page=1, name="b-"))) == ["B-4", "b-2"]
    assert names(ask(page=1, name="^(?!a).-[13]$", use_regex="true")) == ["c-3"]
    assert sorted(names(ask(page=1, name="^b-[[:digit:]]", use_regex="true"))) == ["B-4", "b-2"]
    assert names(ask(page=1, name="nothing")) == []


@pytest.mark.difference("RabbitMQ gives all the arguments")
def test_a_nested_field_can_be_sorted_by_and_chosen(ask):
    column = "arguments.x-max-length"
    rows = ask(sort=column, sort_reverse="true", columns=column).json()
    assert rows == [{"arguments": {"x-max-length": number}} for number in (4, 3, 2, 1)]


def test_a_long_list_is_whole(api, vhost, channel):
    expected = [f"q{number:03}" for number in range(300)]
    for name in expected:
        channel.queue_declare(name, exclusive=True)
    assert sorted(queue["name"] for queue in api.get("queues", vhost)) == expected


@pytest.mark.difference("RabbitMQ's regular expressions give up silently")
def test_a_regular_expression_cannot_hang_the_broker(api, ask, vhost):
    slow, name = "(a|aa)+$", "a" * 80 + "!"
    policy = {"pattern": slow, "definition": {"max-length": 1}}
    api.put("policies", vhost, "before", **policy)
    api.put("queues", vhost, name, durable=True)
    assert api.get("queues", vhost, name)["effective_policy_definition"] == {}
    assert api.request("PUT", "policies", vhost, "after", body=policy).status_code == 400
    assert "takes too long" in ask(name=slow, use_regex="true").json()["reason"]
    assert ask(name="(", use_regex="true").status_code == 400


def test_flowers_broker_view_shows_the_queues(start_broker, open_api):
    broker = start_broker()
    api = open_api(broker.http_url)
    api.put("queues", "/", "celery", durable=True)
    api.post("exchanges", "/", "", "publish", routing_key="celery", payload="task")
    view = FlowerBroker(broker.url.replace("%2F", "/"), http_api=f"{broker.http_url}/api/")
    (queue,) = asyncio.run(view.queues(["celery"]))
    fields = "name", "messages", "messages_ready", "messages_unacknowledged", "consumers"
    assert [queue[field] for field in fields] == ["celery", 1, 1, 0, 0]
