"""Moves an earlier run's files out of the way, and deletes them only once they are made good."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from fp4audit.errors import InputError
from fp4audit.wording import say, some

# Hidden, so that neither `report FOLDER` nor a shell's * takes it up.
EARLIER = ".fp4audit-earlier"


class Earlier:
    """The files that one command has set aside. They stay there if it fails or is killed."""

    def __init__(self) -> None:
        self.places: dict[Path, Path] = {}  # where each is now, by its own path
        self._stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"

    def set_aside(self, path: Path) -> None:
        """Moves a file or folder aside. Of a link only the link goes, and its target stays."""
        place = path.parent / EARLIER / self._stamp / path.name
        try:
            if path.is_symlink() and (path.is_file() or path.is_dir()):
                path.unlink()
            elif path.is_file() or path.is_dir():
                place.parent.mkdir(parents=True, exist_ok=True)
                self.places[path] = path.rename(place)
        except FileNotFoundError:  # another task on this host was quicker
            _remove_empty_folders(place)
        except OSError as error:
            _remove_empty_folders(place)
            raise InputError(f"{path}: cannot be replaced: {error.strerror}") from error

    def restore(self, path: Path) -> None:
        if path in self.places and not os.path.lexists(path):
            (place := self.places.pop(path)).rename(path)
            _remove_empty_folders(place)

    def delete(self, path: Path) -> None:
        if place := self.places.pop(path, None):
            with suppress(OSError):
                shutil.rmtree(place) if place.is_dir() else place.unlink()
            _remove_empty_folders(place)

    def tell(self) -> None:
        for folder in dict.fromkeys(place.parent for place in self.places.values()):
            names = (place.name for place in self.places.values() if place.parent == folder)
            say(f"moved the earlier {some(names, 6)} to {folder}")


def _remove_empty_folders(place: Path) -> None:
    with suppress(OSError):
        place.parent.rmdir()
        place.parent.parent.rmdir()
