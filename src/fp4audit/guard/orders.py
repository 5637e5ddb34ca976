"""What a supervisor is told as it starts, and the files in which it answers."""

import os
import stat
from contextlib import suppress
from typing import NamedTuple, TypedDict

# In the protection's own folder.
JOURNAL, EXIT_CODE, CHANGES, STAND_INS = "journal", "exit-code", "changes.json", "stand-ins"
WRITTEN, REPLACED, DELETED, STARTED = "written", "replaced", "deleted", "started"
SAVED, SENT = "saved", "sent"  # by a library or a storage client that was skipped


class CacheRules(TypedDict):
    """Explained in rules/caches.toml."""

    names: list[str]
    locks: str
    results: str
    variables: list[str]
    below: dict[str, list[str]]
    defaults: dict[str, str]


class RemoteRules(TypedDict):
    """Explained in rules/remote.toml."""

    launchers: list[str]
    storage_clients: list[str]
    copying: list[str]
    changing: list[str]


class Orders(NamedTuple):
    folder: str  # the protection's own
    unprotected: list[str]  # the folders of the probe's records
    is_rehearsal: bool  # it has later turns in the place of other nodes
    alone_marker: str  # the job makes this file once it trains and has no other node
    caches: CacheRules
    remote: RemoteRules


def inherited_sockets() -> list[int]:
    """The descriptors that the job inherits: the socket on which MPI reaches `srun --mpi=pmi2`."""
    with suppress(KeyError, ValueError, OSError):
        if stat.S_ISSOCK(os.fstat(number := int(os.environ["PMI_FD"])).st_mode):
            return [number]
    return []
