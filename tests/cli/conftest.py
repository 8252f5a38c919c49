"""Run the command line against the shared broker.

Starting Python takes longer than most commands do, so `run` calls the command in this process,
unless it needs real file descriptors or an environment of its own. `start` always makes a process.
"""

import json
import os
import subprocess

import pika
import pytest
from click.testing import CliRunner

from amqp_server.management.cli.api import URL_VARIABLE
from amqp_server.management.cli.main import main
from support.amqp import unique_name
from support.api import Api
from support.process import COMMAND


class Cli:
    def __init__(self, url):
        self.url = url
        self.env = os.environ | {URL_VARIABLE: url}
        self.started = []

    def _here(self, arguments, stdin):
        words, env = [os.fsdecode(each) for each in arguments], {URL_VARIABLE: self.url}
        result = CliRunner().invoke(main, words, stdin, env, catch_exceptions=False)
        output = result.stdout_bytes, result.stderr_bytes
        return subprocess.CompletedProcess(words, result.exit_code, *output)

    def run(self, *arguments, stdin=b"", code=0, env=None):
        """Run to the end, and check the exit code. `out` and `err` are the output as text."""
        uses_descriptors = arguments[0] == "consume" or (arguments[0] == "publish" and stdin)
        if uses_descriptors or env:
            command, env = [*COMMAND, *arguments], self.env | (env or {})
            result = subprocess.run(command, input=stdin, capture_output=True, env=env)
        else:
            result = self._here(arguments, stdin)
        result.out, result.err = result.stdout.decode(errors="replace"), result.stderr.decode()
        assert result.returncode == code, result.err
        assert "Traceback" not in result.err, result.err
        return result

    def error(self, code, *arguments, **options):
        """The one line that a failing command prints."""
        (line,) = self.run(*arguments, code=code, **options).err.splitlines()
        return line

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).out)

    def start(self, *arguments, **streams):
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams
        self.started.append(subprocess.Popen([*COMMAND, *arguments], env=self.env, **streams))
        return self.started[-1]


@pytest.fixture
def cli(http_url):
    cli = Cli(http_url)
    yield cli
    for process in cli.started:
        with process:
            process.kill()


@pytest.fixture
def api(http_url):
    api = Api(http_url)
    yield api
    api.close()


@pytest.fixture
def vhost(api):
    name = unique_name()
    api.put("vhosts", name)
    api.put("permissions", name, api.get("whoami")["name"], configure=".*", write=".*", read=".*")
    yield name
    api.request("DELETE", "vhosts", name)


@pytest.fixture
def channel(broker_url, vhost):
    """A confirming channel in `vhost`, where the durable queue `q` exists."""
    parameters = pika.URLParameters(broker_url)
    parameters.virtual_host = vhost
    connection = pika.BlockingConnection(parameters)
    channel = connection.channel()
    channel.confirm_delivery()
    channel.queue_declare("q", durable=True)
    yield channel
    if connection.is_open:
        connection.close()


@pytest.fixture
def terminal():
    """The two ends of a pseudo-terminal: the person's as a file, and the program's descriptor."""
    ours, theirs = os.openpty()
    with open(ours, "r+b", buffering=0) as person:
        yield person, theirs
    os.close(theirs)
