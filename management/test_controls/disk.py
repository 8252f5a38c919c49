"""A data directory that never waits for the drive.

What a killed process has written stays in the system's cache, so only a power cut could tell the
difference, and a test broker's data doesn't outlive one anyway.
"""

from amqp_server.persistence.disk import Directory, File


class _UnsyncedFile:
    def __init__(self, file: File) -> None:
        self._file = file

    def read(self, offset: int, size_bytes: int) -> bytes:
        return self._file.read(offset, size_bytes)

    def write(self, offset: int, *parts: bytes) -> None:
        self._file.write(offset, *parts)

    def truncate(self, size_bytes: int) -> None:
        self._file.truncate(size_bytes)

    def uncache(self, end: int) -> None:
        pass

    def sync(self) -> None:
        pass

    def close(self) -> None:
        self._file.close()


class UnsyncedDirectory(Directory):
    def open(self, name: str) -> File:
        return _UnsyncedFile(super().open(name))

    def create(self, name: str) -> File:
        return _UnsyncedFile(super().create(name))

    def sync(self) -> None:
        pass
