"""A data directory that never waits for the drive.

What a killed process has written stays in the system's cache, so only a power cut could tell the
difference, and a test broker's data doesn't outlive one anyway.
"""

from typing import Any

from amqp_server.persistence.disk import Directory, File


class _UnsyncedFile:
    def __init__(self, file: File) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def uncache(self, end: int) -> None:
        pass

    def sync(self) -> None:
        pass


class UnsyncedDirectory(Directory):
    def open(self, name: str) -> File:
        return _UnsyncedFile(super().open(name))

    def create(self, name: str) -> File:
        return _UnsyncedFile(super().create(name))

    def sync(self) -> None:
        pass
