"""A disk in memory that promises no more than POSIX does.

Until a file is synced, each sector of each write and each change of size may or may not have
reached the disk, in any order, and a sector that was never written may hold rubbish. Until the
directory is synced, the same goes for each create, rename and delete. A rename is atomic, and a
write never harms the bytes beside it.
"""

import errno

SECTOR_BYTES = 512


def _resize(data, size_bytes, filler=bytes):
    del data[size_bytes:]
    data += filler(size_bytes - len(data))


def _put(data, offset, piece, filler=bytes):
    _resize(data, max(len(data), offset), filler)
    data[offset : offset + len(piece)] = piece


def _sectors(offset, piece):
    end = offset + len(piece)
    while offset < end:
        size_bytes = SECTOR_BYTES - offset % SECTOR_BYTES
        yield offset, piece[len(piece) - (end - offset) :][:size_bytes]
        offset += size_bytes


class Inode:
    def __init__(self, content=b""):
        self.synced = bytes(content)
        self.data = bytearray(content)
        self.pending = []  # (offset, bytes) for a write, and (size, None) for a truncation

    def after_power_loss(self, random):
        share = random.choice([0, 0.5, 0.9, 1])
        filler = random.choice([bytes, random.randbytes])
        changes = []
        for offset, piece in self.pending:
            if piece is None or len(piece) > 64 * 1024:  # padding, which is slow to take apart
                changes.append((offset, piece))
            else:
                changes += _sectors(offset, piece)
        if random.random() < 0.5:
            random.shuffle(changes)
        data = bytearray(self.synced)
        for offset, piece in changes:
            if random.random() >= share:
                continue
            if piece is None:
                _resize(data, offset)
            else:
                _put(data, offset, piece, filler)
        return Inode(data)


class SimulatedFile:
    def __init__(self, disk, name, inode):
        self.disk, self.name, self.inode = disk, name, inode

    def read(self, offset, size_bytes):
        self.disk.before_read(self.name)
        return bytes(self.inode.data[offset : offset + size_bytes])

    def read_cached(self, offset, size_bytes):
        is_cached = self.disk.is_cached()
        return bytes(self.inode.data[offset : offset + size_bytes]) if is_cached else None

    def write(self, offset, *parts):
        piece = b"".join(parts)
        self.disk.before_change(f"write {self.name}")
        _put(self.inode.data, offset, piece)
        self.inode.pending.append((offset, piece))

    def uncache(self, end):
        pass

    def truncate(self, size_bytes):
        self.disk.before_change(f"truncate {self.name}")
        _resize(self.inode.data, size_bytes)
        self.inode.pending.append((size_bytes, None))

    def sync(self):
        self.disk.before_change(f"sync {self.name}")
        self.inode.synced, self.inode.pending = bytes(self.inode.data), []

    def close(self):
        self.inode = None


class SimulatedDisk:
    file_class = SimulatedFile

    def __init__(self, contents=None):
        self.files = {name: Inode(content) for name, content in (contents or {}).items()}
        self.before_change = lambda operation: None
        self.before_read = lambda name: None
        self.is_cached = lambda: False
        self._synced = dict(self.files)
        self._pending = []  # each maps names to their new inode, or to None

    def names(self):
        return list(self.files)

    def _inode(self, name):
        if name not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", name)
        return self.files[name]

    def size(self, name):
        return len(self._inode(name).data)

    def open(self, name):
        return self.file_class(self, name, self._inode(name))

    def create(self, name):
        if name in self.files:
            self.open(name).truncate(0)
        else:
            self._change(f"create {name}", {name: Inode()})
        return self.open(name)

    def rename(self, old, new):
        self._change(f"rename {old}", {old: None, new: self._inode(old)})

    def delete(self, name):
        self._change(f"delete {name}", {name: None})

    def _change(self, operation, entries):
        self.before_change(operation)
        self._pending.append(entries)
        self.files = {name: inode for name, inode in (self.files | entries).items() if inode}

    def sync(self):
        self.before_change("sync directory")
        self._synced, self._pending = dict(self.files), []

    def free_bytes(self):
        return 1 << 40

    def contents(self):
        return {name: bytes(inode.data) for name, inode in self.files.items()}

    def after_power_loss(self, random):
        """Another disk, with one of the states that this one could be found in."""
        share = random.choice([0, 0.5, 0.5, 1])
        files = dict(self._synced)
        for entries in self._pending:
            if random.random() < share:
                files |= entries
        return type(self)(
            {name: inode.after_power_loss(random).data for name, inode in files.items() if inode}
        )
