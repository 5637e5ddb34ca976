"""The files of a watch folder. Each is written whole, and none needs a lock."""

import gzip
import json
import shutil
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from fp4audit import limits
from fp4audit.audit import store
from fp4audit.audit.model import Audit
from fp4audit.capture.run_folder import decode_event, read_manifest
from fp4audit.errors import InputError
from fp4audit.files import scratch_folder, written_whole
from fp4audit.policy.loading import settings_from
from fp4audit.policy.settings import Settings
from fp4audit.policy.table import Table
from fp4audit.probe.events import Look
from fp4audit.probe.folders import INBOX, PULSE, PULSE_BYTES
from fp4audit.watch import MANIFEST
from fp4audit.watch.campaign import Campaign

FORMAT_VERSION = 1
_STATE, _LATEST = "campaign.msgpack.gz", "latest.fp4audit"


@dataclass
class Manifest:
    """The latest launch. It holds the settings, so that looks are judged alike on any machine."""

    command: str
    config_name: str = ""
    config: Any = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    launched: float = 0
    format: int = FORMAT_VERSION

    def settings(self) -> Settings:
        return settings_from(Table(self.config, self.config_name), **self.flags)


class WatchFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.inbox = path / INBOX

    def prepare(self, manifest: Manifest) -> None:
        self.inbox.mkdir(parents=True, exist_ok=True)
        with written_whole(self.path / MANIFEST) as draft:
            draft.write_text(json.dumps(asdict(manifest), indent=2) + "\n", encoding="utf-8")
        with suppress(FileExistsError), (self.path / PULSE).open("xb") as file:
            file.write(b" " * PULSE_BYTES)

    def manifest(self) -> Manifest:
        return read_manifest(self.path / MANIFEST, Manifest, FORMAT_VERSION)

    def pulse(self) -> Look | None:
        """It is written in place, so it may be read half done."""
        with suppress(OSError, ValueError), (self.path / PULSE).open("rb") as file:
            if isinstance(look := decode_event(file.read(PULSE_BYTES)), Look):
                return look
        return None

    def campaign(self) -> Campaign:
        path = self.path / _STATE
        try:
            return msgspec.msgpack.decode(unpack(path), type=Campaign)
        except FileNotFoundError:
            return Campaign()
        except ValueError as error:
            raise InputError(f"{path}: cannot be read: {error}") from error

    def latest(self) -> Audit | None:
        """Read from a copy, since the watcher may replace it meanwhile."""
        if not (path := self.path / _LATEST).exists():
            return None
        limits.require_small_file(path, limits.WATCH_FILE_BYTES, "a file of `watch`")
        with scratch_folder() as scratch:
            return store.load(shutil.copyfile(path, scratch / _LATEST))

    def save(self, campaign: Campaign, latest: Audit | None) -> None:
        if latest:
            store.save(latest, self.path / _LATEST)
        with written_whole(self.path / _STATE) as draft:
            draft.write_bytes(gzip.compress(msgspec.msgpack.encode(campaign), compresslevel=1))


def unpack(path: Path) -> bytes:
    """Raises ValueError if the file is damaged."""
    try:
        with gzip.open(path) as file:
            data = file.read(limits.WATCH_FILE_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(error) from error
    if len(data) > limits.WATCH_FILE_BYTES:
        raise limits.too_large(path, limits.WATCH_FILE_BYTES, "a file of `watch`")
    return data
