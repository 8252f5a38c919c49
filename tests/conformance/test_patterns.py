"""A pattern means the same in a permission, a topic permission and a policy as in RabbitMQ.

The table's answers are those of RabbitMQ 4.2.5 on Erlang 27; `--broker-url` checks them again.
"""

import pytest
from pika.exceptions import ChannelClosedByBroker

from support.amqp import check_reply, publish, unique_name

# Each pattern, with names that it matches and names that it doesn't.
TABLE = {
    "^[[:alnum:]]+$": (["jobs", "Q7"], ["a.b", "a]", ":]", "a_b"]),
    "^[[:upper:][:digit:]_-]+$": (["A_1-"], ["a", "["]),
    "^[[:^alpha:]]+$": (["1.2"], ["a1"]),
    "^[[:punct:]][[:xdigit:]][[:space:]]x": (["$f x"], ["$g x", "af x"]),
    "(?i)^[[:lower:]]+$": (["aB"], ["a1"]),
    # Names are bytes of UTF-8, and each is classified as Latin-1.
    "^caf.$": (["cafe"], ["café"]),
    "^caf..$": (["café"], ["cafe"]),
    "^café$": (["café"], ["cafe"]),
    "(?i)^café$": (["CAFé"], ["CAFÉ"]),
    r"^\w+$": (["a_1", "ú"], ["é", "日本"]),
    r"^\d$": (["7"], ["٣"]),
    "^[é]$": ([], ["é"]),
    r"^\xc3\xa9\x{41}\x9?\040z": (["éA z"], ["Ã©A z"]),
    # Anchors
    r"\Aa\z": (["a"], ["a\n", "az", "ba"]),
    r"^a\Z": (["a", "a\n"], ["a\nb", "aZ"]),
    "^a$": (["a", "a\n"], ["b\na"]),
    "(?m)^a$": (["b\na\nc"], ["ba"]),
    "^a.b(?s).c": (["a-b\nc"], ["a\nb-c"]),
    r"\bjobs\B": (["my.jobs2"], ["myjobs2", "my.jobs"]),
    # Escapes and classes
    r"^\Qa.b*\E+$": (["a.b*", "a.b**"], ["axb", "a.b"]),
    r"^a\h\v\Sb": (["a \n-b"], ["ah\v-b"]),
    r"^[\w-.]+$": (["a-b.c"], ["a,b"]),
    "^[]a]+$": (["]a"], ["b"]),
    "^[a&&b||c~~[]+$": (["&|~[a"], ["d"]),
    r"^amq\.gen.*|^\#\-$": (["#-"], ["amqxgen"]),
    # Quantifiers
    "^a{2,3}b{2}c{1,}$": (["aabbc"], ["abbc", "aaaabbc"]),
    "^ab{e}$": (["ab{e}"], ["ab", "ax"]),
    "^a{$": (["a{"], ["a"]),
    "^a*+a": ([], ["aaa"]),
    "^(?>a|ab)c": (["ac"], ["abc"]),
    # Groups
    "^(?!internal[.]).*(?<![.]tmp)$": (["orders"], ["internal.a", "a.tmp"]),
    "^(a(?i)b|c)d$": (["aBd", "Cd"], ["ABd", "abD"]),
    "^a(?i)b(?-i:c)$": (["aBc"], ["Abc", "abC"]),
    r"^(?<team>\w+)\.(?#the same again)\1$": (["ab.ab"], ["ab.cd"]),
    "orders|": (["anything"], []),
}
INVALID = ["(", "a)", "[a", "*a", "[:alnum:]", "[[:letter:]]", "[z-a]", "a{3,2}", "(?<=a+)b", "\\"]
PYTHON_ONLY = [r"\u0041", r"\N{DIGIT ONE}", "(?a)x", "(?u)x"]
UNSUPPORTED = [r"\p{L}", "(a(?1)?b)", "(*UTF8)a", r"a\Kb", "(?x)a b", "a{,3}", "(a{999}){999}"]


@pytest.fixture(scope="module")
def user_url(api, url_for):
    name = unique_name()
    api.put("users", name, password="secret", tags="")
    yield name, lambda vhost: url_for(name, "secret", vhost)
    api.delete("users", name)


def permitted(connection, names, action):
    allowed = []
    for name in names:
        channel = connection.channel()
        channel.confirm_delivery()
        try:
            action(channel, name)
            allowed.append(name)
        except ChannelClosedByBroker as error:
            check_reply(error, 403, ())
    return allowed


@pytest.mark.parametrize("pattern", TABLE)
def test_a_pattern_matches_what_it_does_in_rabbitmq(api, new_vhost, connect, user_url, pattern):
    (user, url), vhost, (matching, others) = user_url, new_vhost(), TABLE[pattern]
    api.put("permissions", vhost, user, configure=pattern, write=".*", read=".*")
    api.put("topic-permissions", vhost, user, exchange="amq.topic", write=pattern, read="")
    api.put("policies", vhost, "p", pattern=pattern, definition={"max-length": 0})
    connection = connect(url(vhost))

    def send(channel, key):
        publish(channel, key, b"", exchange="amq.topic")

    assert permitted(connection, matching + others, send) == matching

    queues = [name for name in matching + others if "\n" not in name]  # which a name can't hold
    expected = [name for name in queues if name in matching]
    assert permitted(connection, queues, lambda channel, q: channel.queue_delete(q)) == expected

    channel = connection.channel()
    channel.confirm_delivery()
    for name in queues:
        api.put("queues", vhost, name, durable=True)
        publish(channel, name, b"dropped if the policy applies")
    assert [name for name in queues if channel.basic_get(name)[0] is None] == expected


def refusals(api, user, vhost, pattern):
    bodies = {
        ("permissions", vhost, user): {"configure": pattern, "write": "", "read": ""},
        ("topic-permissions", vhost, user): {"exchange": "x", "write": pattern, "read": ""},
        ("policies", vhost, "p"): {"pattern": pattern, "definition": {"max-length": 1}},
    }
    answers = [api.request("PUT", *path, body=body) for path, body in bodies.items()]
    assert [answer.status_code for answer in answers] == [400] * 3, pattern
    return [answer.json()["reason"] for answer in answers]


def test_what_rabbitmq_refuses_is_refused(api, new_vhost, user_url):
    vhost = new_vhost()
    for pattern in INVALID + PYTHON_ONLY:
        refusals(api, user_url[0], vhost, pattern)


@pytest.mark.difference("the rarer parts of PCRE are refused")
def test_what_is_not_supported_is_refused_with_the_reason(api, new_vhost, user_url):
    vhost = new_vhost()
    for pattern in UNSUPPORTED:
        for reason in refusals(api, user_url[0], vhost, pattern):
            assert f"'{pattern}' is not a regular expression that this broker supports: " in reason
