"""Nodes in network namespaces of their own, on one bridge with etcd and the clients.

The process that uses this must itself be in a new network namespace, which becomes the hub.
"""

import socket
import subprocess
from urllib.parse import urlsplit

from support.cluster import SECRET, EtcdProcess
from support.process import BrokerProcess

HUB = "10.77.0.254"
_LOGIN = "chaos"


def _run(*command, script):
    subprocess.run(command, input=script, text=True, check=True)


def start_hub(folder):
    """Make the bridge, and return etcd, which listens on it."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare --net`"
    script = f"""link set lo up
        link add name hub type bridge
        address add {HUB}/24 dev hub
        link set hub up\n"""
    _run("ip", "-batch", "-", script=script)
    etcd = EtcdProcess(folder)
    etcd.url = etcd.url.replace("127.0.0.1", HUB)
    return etcd.start()


class Machine(BrokerProcess):
    def __init__(self, folder, number, etcd):
        self.name, self.host = f"n{number}", f"10.77.0.{number}"
        self._etcd_port = urlsplit(etcd.url).port
        (folder / self.name).mkdir()
        options = ["--etcd", etcd.url, "--node-name", self.name]
        options += [f"--{flag}={self.host}" for flag in ("bind", "http-bind", "cluster-bind")]
        options += ["--default-user", _LOGIN, "--default-password", _LOGIN]
        super().__init__(folder / self.name, *options, env=SECRET)
        self._plug_in()
        self.command = [*self._inside, *self.command]

    def _plug_in(self):
        """The namespace lasts as long as `cat` has its input."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._keeper = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], **pipes)
        assert self._keeper.stdout.readline()
        self._inside = ["nsenter", "--net", "--target", str(self._keeper.pid)]
        outside = f"""link add name {self.name} type veth peer name eth0 netns {self._keeper.pid}
            link set {self.name} master hub up\n"""
        _run("ip", "-batch", "-", script=outside)
        inside = f"link set lo up\naddress add {self.host}/24 dev eth0\nlink set eth0 up\n"
        _run(*self._inside, "ip", "-batch", "-", script=inside)

    @property
    def url(self):
        return f"amqp://{_LOGIN}:{_LOGIN}@{self.host}:{self.port}/%2F?heartbeat=0"

    @property
    def http_url(self):
        return f"http://{_LOGIN}:{_LOGIN}@{self.host}:{self.http_port}"

    def cut_off(self, peers=(), etcd=False, refuses=False):
        """Drop or refuse packets, both ways. Clients still reach it. No arguments heal it."""
        script = "flush ruleset\nadd table ip cut\n"
        verdict = "tcp flags & rst == 0 reject with tcp reset" if refuses else "drop"
        for hook, end in ("input", "s"), ("output", "d"):
            script += f"add chain ip cut {hook} {{ type filter hook {hook} priority 0; }}\n"
            matches = [f"ip {end}addr {peer.host}" for peer in peers]
            matches += [f"ip {end}addr {HUB} tcp {end}port {self._etcd_port}"] * etcd
            script += "".join(f"add rule ip cut {hook} {match} {verdict}\n" for match in matches)
        _run(*self._inside, "nft", "-f", "-", script=script)

    def close(self):
        if self.process is not None:
            self.kill()
        self._keeper.communicate()
