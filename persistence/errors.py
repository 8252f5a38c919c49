"""Storage faults. Each message is one line that an operator can act on."""


class StorageError(Exception):
    """The data directory can't be used."""


class SyncFailed(StorageError):
    """The system may have dropped what it couldn't sync, so a retry would prove nothing."""


class Unreadable(StorageError):
    """Stored messages can't be had now: their read is under way, or will be tried again."""


class DamagedData(StorageError):
    def __init__(self, name: str, offset: int, problem: str) -> None:
        super().__init__(f"{name} is damaged at offset {offset}: {problem}")
        self.name = name
        self.offset = offset
        self.problem = problem
