"""An empty value, as from a shell variable that was never set, is a usage error."""

import os
import subprocess

import pytest

from support.process import COMMAND

SERVE = ["serve", "--port", "0", "--http-port", "0"]


@pytest.fixture
def refusal(tmp_path):
    """The last line of a command that must exit with 2, and leave no file behind."""
    home = tmp_path / "home"
    (home / "amqp-server").mkdir(parents=True)

    def run(*arguments, **variables):
        env = os.environ | {"HOME": str(home), "XDG_DATA_HOME": str(home)} | variables
        done = subprocess.run(
            [*COMMAND, *arguments], cwd=home, env=env, capture_output=True, text=True, timeout=30
        )
        assert done.returncode == 2, done.stderr
        assert [path.name for path in home.rglob("*")] == ["amqp-server"]
        return done.stderr.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    "command",
    [
        [*SERVE, "--data-dir"],
        [*SERVE, "--bind"],
        [*SERVE, "--etcd"],
        [*SERVE, "--default-user"],
        [*SERVE, "--config"],
        ["data", "check", "--data-dir"],
        ["data", "repair", "--data-dir"],
        ["data", "backup", "copy", "--data-dir"],
        ["data", "backup"],
        ["cluster", "dev", "--port", "0", "--http-port", "0", "--data-dir"],
        ["definitions", "import"],
    ],
    ids=" ".join,
)
def test_an_empty_argument_is_refused(refusal, command):
    assert "it is empty" in refusal(*command, "")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (SERVE, "DATA_DIR"),
        (SERVE, "ETCD"),
        (SERVE, "DEFINITIONS"),
        (SERVE, "TLS_ONLY"),
        (SERVE, "CONFIG"),
        (["data", "repair"], "DATA_DIR"),
        (["status"], "URL"),
    ],
)
def test_an_empty_variable_is_refused(refusal, command, name):
    variable = f"AMQP_SERVER_{name}"
    assert f"{variable}: it is empty" in refusal(*command, **{variable: ""})


@pytest.mark.parametrize("key", ["data_dir", "http_bind"])
def test_an_empty_value_in_the_file_is_refused(refusal, tmp_path, key):
    (tmp_path / "broker.toml").write_text(f'{key} = ""')
    assert f"'{key}': it is empty" in refusal(*SERVE, "--config", tmp_path / "broker.toml")


def test_a_flag_overrides_an_empty_variable(start_broker):
    broker = start_broker(env={"AMQP_SERVER_DATA_DIR": ""})
    assert f"{broker.data_dir}\n" in broker.banner
