"""Moving in, from RabbitMQ if one is given, and from another broker of ours."""

import os
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import pika
import pytest
from cli.conftest import Cli
from tools.manual import DOCS, run_examples

from amqp_server.management.cli.migrate_messages import fetched, opened, parts_of, queue_counts
from amqp_server.management.client import ApiClient
from amqp_server.wire.properties import Properties
from support.amqp import (
    QUORUM,
    count,
    drain_bodies,
    get,
    numbered,
    publish,
    unique_name,
    wait_for_count,
)
from support.api import Api
from support.waiting import wait_until

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


def connect(url, vhost, user=None):
    parameters = pika.URLParameters(url)
    parameters.virtual_host = vhost
    if user:
        parameters.credentials = pika.PlainCredentials(user, "secret")
    return pika.BlockingConnection(parameters)


@pytest.fixture(params=["rabbitmq", "amqp-server"])
def old(request):
    """The source, with a virtual host and a user of the same name that are this test's own."""
    if request.param == "rabbitmq":
        url, http_url = map(request.config.getoption, ["--rabbitmq-url", "--rabbitmq-http-url"])
        if not (url and http_url):
            pytest.skip("needs --rabbitmq-url and --rabbitmq-http-url")
    else:
        url, http_url = map(request.getfixturevalue, ["broker_url", "http_url"])
    name = unique_name()
    with closing(Api(http_url)) as api:
        api.put("vhosts", name)
        api.put("users", name, password="secret", tags="")
        try:
            for user in name, api.get("whoami")["name"]:
                api.put("permissions", name, user, **EVERYTHING)
            with connect(url, name, name) as connection:
                channel = connection.channel()
                yield SimpleNamespace(
                    url=url, http_url=http_url, api=api, vhost=name, channel=channel
                )
        finally:
            api.delete("vhosts", name)
            api.delete("users", name)


@pytest.fixture
def new(start_broker):
    return start_broker()


@pytest.fixture
def command(old):
    return "migrate", "--from", old.http_url, "--vhost", old.vhost


@pytest.fixture
def migrate(command, new):
    return lambda *options, code=0: Cli(new.http_url).run(*command, *options, code=code)


def fill(old, queue, bodies, **declaration):
    old.channel.queue_declare(queue, **{"durable": True} | declaration)
    publish(old.channel, queue, *bodies, delivery_mode=2)
    wait_for_count(old.channel, queue, len(bodies))


def raw_messages(url, vhost, queue):
    """As they are on the wire. They stay in the queue."""
    login, address = ApiClient(f"http://{urlsplit(url).netloc}"), urlsplit(url)
    with closing(login), opened(login, (address.hostname, address.port), vhost) as source:
        total, _ = queue_counts(source, queue)
        return [parts_of(each) for each in fetched(source, queue, total)]


def bodies_in(broker, vhost, queue):
    with connect(broker.url, vhost) as connection:
        return drain_bodies(connection.channel(), queue)


def test_definitions_are_copied_and_messages_left_alone(old, new, migrate):
    fill(old, "orders", [b"stays"])
    old.channel.exchange_declare("shop", "topic", durable=True)
    old.channel.queue_bind("orders", "shop", "order.*")
    old.api.put("policies", old.vhost, "short", pattern="^orders$", definition={"max-length": 1})
    migrate()
    with connect(new.url, old.vhost, user=old.vhost) as connection:
        channel = connection.channel()
        publish(channel, "order.new", b"1", b"2", exchange="shop")
        assert drain_bodies(channel, "orders") == [b"2"]
    with closing(Api(new.http_url)) as api:
        assert {each["name"] for each in api.get("vhosts")} == {"/", old.vhost}
    assert not get(old.channel, "orders").method.redelivered


def test_backlogs_arrive_in_order_and_are_on_disk(old, new, migrate):
    backlogs = {
        "classic": numbered(4500),
        "quorum": numbered(700),
        "large": [os.urandom(3 << 20), b""],
    }
    for name, bodies in backlogs.items():
        fill(old, name, bodies, arguments=QUORUM if name == "quorum" else None)
    backlogs["auto"] = numbered(3)
    fill(old, "auto", backlogs["auto"], auto_delete=True)
    migrate("--messages")
    new.restart(kill=True)
    for name, bodies in backlogs.items():
        assert bodies_in(new, old.vhost, name) == bodies
        assert count(old.channel, name) == 0


class Encoded(pika.BasicProperties):
    """Properties that pika sends as they are."""

    def __init__(self, header):
        super().__init__()
        self.encode = lambda: [header[12:]]


def test_properties_and_addresses_arrive_byte_for_byte(old, new, migrate):
    for name in "q", "copy":
        old.channel.queue_declare(name, durable=True)
    old.channel.queue_bind("q", "amq.direct", "the.key")
    values = {"user_id": old.vhost, "expiration": "600000", "timestamp": 1 << 60, "type": ""}
    properties = Properties.of(values | {"headers": {"CC": ["copy"], "double": 0.1, "long": 1}}, 2)
    odd = {b"float": b"f\x3d\xcc\xcc\xcd", b"not text": b"S\0\0\0\1\xff", b"short": b"s\0\1"}
    in_rabbitmqs_order = sorted((properties.header_fields() | odd).items())
    properties.set_header_fields(dict(in_rabbitmqs_order))
    old.channel.basic_publish("amq.direct", "the.key", b"hi", Encoded(properties.encode()))
    wait_for_count(old.channel, "q", 1)
    migrate("--messages")
    sent = b"amq.direct", b"the.key", properties.encode(), b"hi"
    assert raw_messages(new.url, old.vhost, "q") == [sent]
    assert raw_messages(new.url, old.vhost, "copy") == []


def test_what_does_not_fit_stays_in_the_source_until_the_next_run(old, new, migrate):
    fill(old, "q", numbered(900))
    migrate()
    with closing(Api(new.http_url)) as api:
        api.put("policies", old.vhost, "small", pattern="q", definition={"max-length": 600})
    assert "is full" in migrate("--messages", code=1).err
    wait_for_count(old.channel, "q", 300)
    first = bodies_in(new, old.vhost, "q")
    migrate("--messages")
    assert first + bodies_in(new, old.vhost, "q") == numbered(900)


@pytest.mark.parametrize(
    "namesake", [{"durable": False}, {"durable": True, "arguments": {"x-message-ttl": 1}}]
)
def test_the_messages_of_a_skipped_queue_do_not_go_to_its_namesake(old, new, migrate, namesake):
    migrate()
    with connect(new.url, old.vhost) as connection:
        connection.channel().queue_declare("q", **namesake)
    for name in "q", "q2":
        fill(old, name, numbered(3))
    assert "Left the messages of queue 'q' " in migrate("--messages", "--skip-unsupported").err
    assert count(old.channel, "q") == 3
    assert bodies_in(new, old.vhost, "q2") == numbered(3)


def test_a_crash_here_loses_nothing(old, new, migrate, command):
    fill(old, "q", numbered(10_000))
    migrate()
    with (
        closing(Api(new.http_url)) as api,
        Cli(new.http_url).start(*command, "--messages") as mover,
    ):
        wait_until(lambda: api.get("queues", old.vhost, "q")["messages_ready"])
        new.kill()
        mover.communicate()
    new.start()
    migrate("--messages")
    assert list(dict.fromkeys(bodies_in(new, old.vhost, "q"))) == numbered(10_000)


@pytest.mark.parametrize("ready", [0, 2])
def test_a_queue_with_consumers_is_left_alone(old, new, migrate, ready):
    fill(old, "busy", numbered(ready + 1))
    old.channel.basic_qos(prefetch_count=1)
    old.channel.basic_consume("busy", lambda *_: None)
    assert "1 consumer there" in migrate("--messages", code=1).err
    assert count(old.channel, "busy") == ready


def test_the_user_who_migrates_keeps_their_password(old, new, command):
    with closing(Api(new.http_url)) as api:
        api.put("users", old.vhost, password="other", tags="administrator")
    fill(old, "q", [b"job"])
    Cli(new.http_url.replace("guest:guest", f"{old.vhost}:other")).run(*command, "--messages")
    assert bodies_in(new, old.vhost, "q") == [b"job"]


def definitions_of(broker_url):
    with closing(Api(broker_url)) as api:
        return api.get("definitions")


def test_guest_does_not_come_to_a_broker_that_has_none(old, start_broker, command):
    new = start_broker("--default-user", "admin", "--default-password", "secret")
    url = new.http_url.replace("guest:guest", "admin:secret")
    fill(old, "q", [b"job"])
    assert "Left out user 'guest'" in Cli(url).run(*command, "--messages").err
    assert {user["name"] for user in definitions_of(url)["users"]} == {"admin", old.vhost}
    with connect(new.url, old.vhost, user=old.vhost) as connection:
        assert drain_bodies(connection.channel(), "q") == [b"job"]


def put_rules(api, name, number):
    """One of each thing that an import replaces, all different for each number."""
    api.put("vhosts", name, description=f"version {number}")
    api.put("vhost-limits", name, "max-queues", value=number)
    api.put("users", name, password=f"password {number}", tags="")
    api.put("permissions", name, name, **EVERYTHING | {"read": f"^{number}"})
    api.put("topic-permissions", name, name, exchange="amq.topic", write=f"^{number}", read="")
    api.put("policies", name, "limit", pattern="^q$", definition={"max-length": number})


def test_a_second_run_keeps_and_names_what_was_changed_here(old, new, migrate):
    fill(old, "q", [])
    put_rules(old.api, old.vhost, 10)
    migrate()
    first = definitions_of(new.http_url)
    assert "--overwrite" not in migrate().err
    with closing(Api(new.http_url)) as api:
        put_rules(api, old.vhost, 20)
    changed = definitions_of(new.http_url)
    assert migrate().err.count("Kept ") == 6
    assert definitions_of(new.http_url) == changed
    assert migrate("--overwrite").err.count("Replacing ") == 6
    assert definitions_of(new.http_url) == first


def test_a_second_run_adds_new_queues_but_no_user_or_policy_deleted_here(old, new, migrate):
    fill(old, "q", [])
    old.api.put("policies", old.vhost, "brief", pattern="", definition={"message-ttl": 600_000})
    migrate()
    with closing(Api(new.http_url)) as api:
        api.delete("users", old.vhost)
        api.delete("policies", old.vhost, "brief")
    fill(old, "newer", [b"job"])
    said = migrate("--messages").err
    for words in f"Left out user '{old.vhost}'", "Left out policy 'brief'", "Adding queue 'newer'":
        assert words in said
    here = definitions_of(new.http_url)
    assert ([user["name"] for user in here["users"]], here["policies"]) == (["guest"], [])
    assert bodies_in(new, old.vhost, "newer") == [b"job"]


@pytest.mark.parametrize("old", ["rabbitmq"], indirect=True)
def test_nothing_is_sent_that_would_lock_an_administrator_out(old, new, tmp_path):
    for url in old.http_url, new.http_url:
        with closing(Api(url)) as api:
            api.put("users", old.vhost, password="secret", tags="administrator")
    address = urlsplit(old.http_url)
    rabbitmq = Cli(f"{address.scheme}://{old.vhost}:secret@{address.netloc.rpartition('@')[2]}")
    before = definitions_of(old.http_url)
    assert "is not an amqp-server" in rabbitmq.error(2, "migrate", "--from", new.http_url)
    Cli(new.http_url).run("definitions", "export", tmp_path / "ours.json")
    assert "would lock" in rabbitmq.error(1, "definitions", "import", tmp_path / "ours.json")
    assert definitions_of(old.http_url) == before


def test_the_example_prints_what_the_manual_shows(old, new):
    fill(old, "orders", numbered(3))
    page = (DOCS / "migrating.md").read_text().replace("shop", old.vhost)
    page = page.replace("http://admin@old-rabbit:15672", old.http_url)
    assert run_examples(page, Cli(new.http_url).env) == 2


def test_a_wrong_source_is_named(cli, new, http_url):
    assert "same broker" in cli.error(2, "migrate", "--from", http_url)
    assert "HTTP API" in cli.error(2, "migrate", "--from", new.url)
    assert "no vhost 'x'" in cli.error(5, "migrate", "--from", new.http_url, "-V", "x")
    wrong = new.http_url.replace(":guest", ":wrong")
    assert f":{new.http_port} refused" in cli.error(4, "migrate", "--from", wrong)
