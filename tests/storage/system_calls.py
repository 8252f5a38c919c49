"""Record what a real broker asks of the system, and repeat it on the simulated disk."""

import re
from pathlib import Path
from typing import NamedTuple

from storage.simulation.disk import SimulatedDisk

from support.cluster import require
from support.waiting import wait_until

_CALLS = "open(at)?|pwritev2?|ftruncate|f(data)?sync|(rename|unlink|mkdir)(at2?)?|send(to|msg)"
_SUCCESS = re.compile(r"(\w+)\((.*)\) += (\d+)")
_HEX = r"((?:\\x\w\w)*)"
NO_DATA = ("lock", "reserve")


class Call(NamedTuple):
    name: str  # the same for all forms of a call, such as `rename` and `renameat2`
    target: str  # the path of its descriptor, if it takes one
    strings: list[bytes]
    rest: list[str]  # the arguments after the descriptor or after the data
    result: int


def _unescaped(text):
    return bytes.fromhex(text.replace("\\x", ""))


class Trace:
    """The successful calls of a broker's threads, as they ended, over all its runs."""

    def __init__(self, broker):
        require("strace")
        self._broker, self._path = broker, broker.log_path.with_name("trace")
        self._path.touch()
        # With -D the broker stays our child, so that signals reach it.
        options = ["-DfyA", "-xx", "-s10000000", "--seccomp-bpf", f"-etrace=/^({_CALLS})$"]
        broker.command = ["strace", *options, f"-o{self._path}", *broker.command]

    def wait_for_end(self):
        ended = re.compile(rf"^{self._broker.process.pid} +\+\+\+", re.MULTILINE)
        wait_until(lambda: ended.search(self._path.read_text()))

    def _successes(self):
        """A call during which another thread was heard from takes two lines."""
        begun = {}
        for line in self._path.read_text().splitlines():
            thread, text = line.split(maxsplit=1)
            if text.startswith("<..."):
                text = begun.pop(thread) + text.partition("resumed>")[2]
            if text.endswith(" <unfinished ...>"):
                begun[thread] = text.removesuffix(" <unfinished ...>")
            elif success := _SUCCESS.match(text):
                yield success.groups()

    def calls(self):
        for name, arguments, result in self._successes():
            descriptor = re.match(rf"\d+<{_HEX}", arguments)
            yield Call(
                re.sub(r"^f(data)?|(at|v)2?$|to$|msg$", "", name),
                _unescaped(descriptor[1]).decode() if descriptor else "",
                [_unescaped(each) for each in re.findall(f'"{_HEX}"', arguments)],
                arguments.rpartition("]")[2].split(", ")[1:],
                int(result),
            )


class Replica:
    """A data directory as the calls have left it, with all that they have not made durable."""

    def __init__(self, folder):
        self.disk = SimulatedDisk()
        self._folder = folder
        self._is_made = self._is_findable = False  # the directory itself

    def after_power_loss(self, random):
        return self.disk.after_power_loss(random) if self._is_findable else SimulatedDisk()

    def apply(self, call):
        """Say whether the call concerned the data."""
        paths = [Path(call.target)] if call.target else [Path(s.decode()) for s in call.strings]
        if call.name == "mkdir" and paths == [self._folder]:
            self._is_made = True
        elif call.name == "sync" and paths == [self._folder.parent]:
            self._is_findable = self._is_made
        elif call.name == "sync" and paths == [self._folder]:
            self.disk.sync()
        elif paths and paths[0].parent == self._folder and paths[0].name not in NO_DATA:
            return self._apply_to_file(call, *(path.name for path in paths))
        else:
            return False
        return True

    def _apply_to_file(self, call, name, new_name=None):
        if call.name == "open" and "O_CREAT" in "".join(call.rest):
            self.disk.create(name)
        elif name not in self.disk.files or call.name == "open":  # the large reserve has no name
            return False
        elif call.name == "pwrite":
            self.disk.open(name).write(int(call.rest[1]), b"".join(call.strings)[: call.result])
        elif call.name == "truncate":
            self.disk.open(name).truncate(int(call.rest[0]))
        elif call.name == "sync":
            self.disk.open(name).sync()
        elif call.name == "rename":
            self.disk.rename(name, new_name)
        else:
            self.disk.delete(name)
        return True
