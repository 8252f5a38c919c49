"""The plugin as a user's project meets it: through the entry point, in a pytest of its own."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CLASHING = ("management", "persistence", "exchanges")
# Ours by its entry point's name. The other plugins of this environment take seconds to load.
PYTEST = ("-m", "pytest", "--disable-plugin-autoload", "-p", "amqp_server")
THEIR_TEST = """
def test_theirs(amqp_broker):
    import management, persistence, exchanges
    assert management.IS_THEIRS and persistence.IS_THEIRS and exchanges.IS_THEIRS
"""


@pytest.fixture
def run_python(tmp_path):
    def run(*arguments, **env):
        inherited = {name: it for name, it in os.environ.items() if not name.startswith("PYTEST_")}
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=inherited | env,
            capture_output=True,
            text=True,
        )
        return result.stdout + result.stderr

    return run


def test_the_example_passes_under_xdist_in_a_project_with_our_package_names(tmp_path, run_python):
    shutil.copy(ROOT / "examples/test_orders.py", tmp_path)
    for name in (*CLASHING, "msgpack"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("IS_THEIRS = True")
    (tmp_path / "test_theirs.py").write_text(THEIR_TEST)
    misleading = {"PYTHONPATH": str(tmp_path), "AMQP_SERVER_DEFAULT_USER": "nobody"}
    assert "4 passed" in run_python(*PYTEST, "-p", "xdist", "-n", "2", **misleading)


def test_the_manual_quotes_the_example():
    quoted = (ROOT / "docs/testing.md").read_text().split("```python\n")[1].split("```")[0]
    assert quoted in (ROOT / "examples/test_orders.py").read_text()


def test_we_install_one_top_level_package():
    ours = [name for name, owners in packages_distributions().items() if "amqp-server" in owners]
    assert ours == ["amqp_server"]


def test_unused_it_loads_only_the_plugin_and_a_failed_test_shows_the_log(tmp_path, run_python):
    (tmp_path / "test_theirs.py").write_text(
        "import socket, sys\n"
        "def test_unused():\n"
        "    loaded = {name for name in sys.modules if name.startswith('amqp_server.')}\n"
        "    assert loaded == {'amqp_server.testing', 'amqp_server.testing.plugin'}\n"
        "def test_failing(amqp_broker):\n"
        "    with socket.create_connection((amqp_broker.host, amqp_broker.port)) as client:\n"
        "        client.sendall(b'NOT AMQP')\n"
        "        assert client.recv(8) == b''\n"
    )
    output = run_python(*PYTEST)
    assert "1 failed, 1 passed" in output
    assert "expected the AMQP 0-9-1 protocol header" in output
