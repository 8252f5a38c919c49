import pika
import pytest
from pika.exceptions import ProbableAuthenticationError

from amqp_server.broker.auth.logins import Logins
from amqp_server.broker.auth.passwords import hash_password
from amqp_server.broker.restore import restore_broker
from amqp_server.persistence.disk import Directory
from amqp_server.persistence.recovery import open_store

FIRST_USER = {"AMQP_SERVER_DEFAULT_USER": "app", "AMQP_SERVER_DEFAULT_PASSWORD": "hunter2-right"}


def log_in(broker, name, password):
    credentials = pika.PlainCredentials(name, password)
    parameters = pika.ConnectionParameters("127.0.0.1", broker.port, credentials=credentials)
    pika.BlockingConnection(parameters).close()


def test_a_first_user_replaces_guest_and_no_password_is_written_down(start_broker):
    broker = start_broker("--log-level", "debug", env=FIRST_USER)
    broker.env = {}
    broker.restart(kill=True)
    log_in(broker, "app", "hunter2-right")
    for name, password in ("app", "hunter2-wrong"), ("guest", "guest"):
        with pytest.raises(ProbableAuthenticationError):
            log_in(broker, name, password)
    broker.kill()
    written = [path.read_bytes() for path in (broker.log_path, *broker.data_dir.iterdir())]
    assert b"hunter2" not in b"".join(written) + broker.banner.encode()


class Desk:
    """Logins, with the thread's work done by hand."""

    def __init__(self, folder):
        self.users = restore_broker(open_store(Directory(folder)), 0).users
        self.users.put("app", hash_password(b"right"), [])
        self.tasks, self.outcomes = [], []
        self.logins = Logins(self.users, lambda *task: self.tasks.append(task))

    def ask(self, name, password, host="127.0.0.1"):
        self.logins.check(
            name, password, host, lambda user: self.outcomes.append(user and user.name)
        )

    def work(self):
        done = 0
        while self.tasks:
            task, callback = self.tasks.pop()
            callback(task())
            done += 1
        return done


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def test_guest_logs_in_from_loopback_only(desk):
    for host in "127.0.0.1", "::1", "::ffff:127.0.0.1", "192.0.2.1", "::ffff:192.0.2.1":
        desk.ask("guest", b"guest", host)
        desk.work()
    assert desk.outcomes == ["guest", "guest", "guest", None, None]


def test_a_storm_of_reconnects_costs_one_slow_hash(desk):
    for _ in range(500):
        desk.ask("app", b"right")
    assert desk.outcomes == []
    assert desk.work() == 1
    desk.ask("app", b"right", "192.0.2.1")
    assert desk.outcomes == ["app"] * 501


def test_a_remembered_password_stops_working_when_it_is_changed(desk):
    desk.ask("app", b"right")
    desk.work()
    desk.users.put("app", hash_password(b"new"), [])
    desk.ask("app", b"right")
    desk.work()
    assert desk.outcomes == ["app", None]


def test_a_host_that_keeps_failing_does_not_keep_another_waiting(desk):
    for guess in range(4):
        desk.ask("app", b"guess %d" % guess, "192.0.2.1")
    desk.ask("app", b"right", "192.0.2.2")
    desk.work()
    assert desk.outcomes == [None, "app", None, None, None]
