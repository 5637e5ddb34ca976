"""What a supervisor is told as it starts, and the files in which it answers."""

from typing import NamedTuple, TypedDict

# In the protection's own folder.
JOURNAL, EXIT_CODE, CHANGES, STAND_INS = "journal", "exit-code", "changes.json", "stand-ins"
WRITTEN, REPLACED, DELETED, STARTED = "written", "replaced", "deleted", "started"


class CacheRules(TypedDict):
    """Explained in rules/caches.toml."""

    names: list[str]
    locks: str
    results: str
    variables: list[str]
    below: dict[str, list[str]]
    defaults: dict[str, str]


class Orders(NamedTuple):
    folder: str  # the protection's own
    unprotected: list[str]  # the folders of the probe's records
    has_peers: bool  # other nodes may run the same job
    alone_marker: str  # once this file is there, training has begun and there is no other node
    caches: CacheRules
    remote_launchers: list[str]  # programs that would start processes beyond the filter's reach
