"""The one interface to files, so that tests can swap in a disk that loses unsynced writes."""

import contextlib
import fcntl
import os
import shutil
import sys
from pathlib import Path
from typing import ClassVar, Protocol

from amqp_server.persistence.errors import StorageError, SyncFailed

LOCK_NAME = "lock"
_LOCKED = "it is locked by another amqp-server"
_MAX_PARTS = 1024  # of one system call


class File(Protocol):
    def read(self, offset: int, size_bytes: int) -> bytes: ...

    def read_cached(self, offset: int, size_bytes: int) -> bytes | None:
        """The bytes, if the system has them all in memory. It never waits for the disk."""

    def write(self, offset: int, *parts: bytes) -> None:
        """Write all of it or raise `OSError`, which may leave some of it written."""

    def truncate(self, size_bytes: int) -> None: ...

    def uncache(self, end: int) -> None:
        """Hint that what lies before `end` won't be read soon, and may be written out now."""

    def sync(self) -> None:
        """Make the content durable, but not the name. Raises `SyncFailed`."""

    def close(self) -> None: ...


class Disk(Protocol):
    """One flat directory. Several threads use it, each with files of its own."""

    def names(self) -> list[str]: ...

    def size(self, name: str) -> int: ...

    def open(self, name: str) -> File: ...

    def create(self, name: str) -> File:
        """Open an empty file, replacing any of that name."""

    def rename(self, old: str, new: str) -> None: ...

    def delete(self, name: str) -> None: ...

    def sync(self) -> None:
        """Make the names durable. Raises `SyncFailed`."""

    def free_bytes(self) -> int: ...


def read_part(disk: Disk, name: str, offset: int, size_bytes: int) -> bytes:
    file = disk.open(name)
    try:
        return file.read(offset, size_bytes)
    finally:
        file.close()


def read_file(disk: Disk, name: str) -> bytes:
    return read_part(disk, name, 0, disk.size(name))


def sync_file(disk: Disk, name: str) -> None:
    file = disk.open(name)
    try:
        file.sync()
    finally:
        file.close()


def replace_file(disk: Disk, name: str, *parts: bytes) -> None:
    """After a crash, `name` has its old content or all of the new."""
    draft = name + ".new"
    file = disk.create(draft)
    try:
        file.write(0, *parts)
        file.sync()
    except OSError:
        disk.delete(draft)
        raise
    finally:
        file.close()
    disk.rename(draft, name)
    disk.sync()


def numbered_name(prefix: str, number: int) -> str:
    return f"{prefix}-{number:08}"


def numbers_named(disk: Disk, prefix: str) -> list[int]:
    parts = (name.partition("-") for name in disk.names())
    return sorted(int(rest) for first, _, rest in parts if first == prefix and rest.isdecimal())


class DiskCall:
    """A system call that may wait for the disk. While it lasts, it is in `under_way`."""

    under_way: ClassVar[set["DiskCall"]] = set()

    def __init__(self, action: str, path: Path) -> None:
        self.action = action
        self.path = path

    def __enter__(self) -> None:
        self.under_way.add(self)

    def __exit__(self, *_: object) -> None:
        self.under_way.remove(self)


def _sync(descriptor: int, path: Path) -> None:
    try:
        with DiskCall("sync", path):
            if sys.platform == "darwin":  # its fsync stops at the drive's cache
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            else:
                os.fdatasync(descriptor)
    except OSError as error:
        raise SyncFailed(f"cannot sync {path}: {error.strerror}") from error


class _LocalFile:
    def __init__(self, path: Path, flags: int) -> None:
        self._path = path
        with DiskCall("open", path):
            self._descriptor = os.open(path, os.O_RDWR | flags, 0o600)

    def read(self, offset: int, size_bytes: int) -> bytes:
        with DiskCall("read", self._path):
            return os.pread(self._descriptor, size_bytes, offset)

    def read_cached(self, offset: int, size_bytes: int) -> bytes | None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # also where the file system can't tell
                data = bytearray(size_bytes)
                if os.preadv(self._descriptor, [data], offset, os.RWF_NOWAIT) == size_bytes:
                    return bytes(data)
        return None

    def write(self, offset: int, *parts: bytes) -> None:
        for at in range(0, len(parts), _MAX_PARTS):
            some = parts[at : at + _MAX_PARTS]
            with DiskCall("write", self._path):
                written = os.pwritev(self._descriptor, some, offset)
            size_bytes = sum(map(len, some))
            if written < size_bytes:
                self.write(offset + written, b"".join(some)[written:])
            offset += size_bytes

    def truncate(self, size_bytes: int) -> None:
        os.ftruncate(self._descriptor, size_bytes)

    def uncache(self, end: int) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError), DiskCall("write", self._path):
                os.posix_fadvise(self._descriptor, 0, end, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        _sync(self._descriptor, self._path)

    def close(self) -> None:
        os.close(self._descriptor)


def _make_directory(path: Path) -> None:
    """Create what is missing of `path`, durably. Only the owner may enter the last part."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in missing:
        descriptor = os.open(folder.parent, os.O_RDONLY)
        _sync(descriptor, folder.parent)
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StorageError(_LOCKED) from None


class Directory:
    """A real directory, created if need be and locked until `close` or the process's end.

    The lock is on the empty file `lock`, because NFS shows other hosts no lock on a directory.
    That file is made just before the first change, so a directory that is only read, or is
    refused, stays as it was. The directory itself is locked too, for releases without that file.
    """

    def __init__(self, path: Path, lock: bool = True) -> None:
        """Without `lock`, it is only for reading what another process may be changing."""
        self.path = path
        self._lock_file: int | None = None
        try:
            _make_directory(path)
        except FileExistsError:
            raise StorageError("it is not a directory") from None
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not os.access(path, os.W_OK):
                raise StorageError("it is not writable")
            if lock:
                _lock(self._descriptor)
                with contextlib.suppress(FileNotFoundError):
                    self._take_lock_file(0)
        except (StorageError, OSError):
            self.close()
            raise

    def _take_lock_file(self, flags: int) -> None:
        descriptor = os.open(self.path / LOCK_NAME, os.O_RDWR | flags, 0o600)  # NFS needs O_RDWR
        try:
            _lock(descriptor)
        except (StorageError, OSError):
            os.close(descriptor)
            raise
        self._lock_file = descriptor

    def _before_change(self) -> None:
        if self._lock_file is None:
            try:
                self._take_lock_file(os.O_CREAT | os.O_EXCL)
            except FileExistsError:  # another host has come since, so what we read may be stale
                raise StorageError(_LOCKED) from None

    def names(self) -> list[str]:
        return os.listdir(self.path)

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def open(self, name: str) -> File:
        return _LocalFile(self.path / name, 0)

    def create(self, name: str) -> File:
        self._before_change()
        return _LocalFile(self.path / name, os.O_CREAT | os.O_TRUNC)

    def rename(self, old: str, new: str) -> None:
        self._before_change()
        with DiskCall("rename", self.path / old):
            (self.path / old).rename(self.path / new)

    def delete(self, name: str) -> None:
        self._before_change()
        with DiskCall("delete", self.path / name):
            (self.path / name).unlink(missing_ok=True)

    def sync(self) -> None:
        self._before_change()
        _sync(self._descriptor, self.path)

    def free_bytes(self) -> int:
        with DiskCall("look at", self.path):
            return shutil.disk_usage(self.path).free

    def close(self) -> None:
        if self._lock_file is not None:
            os.close(self._lock_file)
        os.close(self._descriptor)
