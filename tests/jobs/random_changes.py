"""Changes the working folder at random, and prints every result: random_changes.py SEED [alone]

With `alone`, it tells the supervisor halfway what the probe tells it after a first step.
"""

import errno
import json
import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ["a", "b", "d", "e", "link"]
chance = random.Random(sys.argv[1])


def path():
    return Path(*chance.choices(NAMES, k=chance.choice([1, 1, 1, 2, 2, 3])))


def put(mode):
    with path().open(mode) as file:
        file.write(f"{chance.random():.3f}")


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def read(name):
    return name.read_text() if name.is_file() else name.is_dir() and names_in(name)


def replace_whole():
    Path(draft := f"{path()}.tmp").write_text("draft")
    Path(draft).replace(path())


def enter():
    folder, here = path(), Path.cwd()
    os.chdir(folder)
    try:
        Path("a").write_text("from inside")
        return names_in(Path()), Path("../b").exists()
    finally:
        os.chdir(here)


def tree(folder=Path()):
    return {
        each.name: f"-> {each.readlink()}"
        if each.is_symlink()
        else tree(each)
        if each.is_dir()
        else (each.read_text(), each.stat().st_size)
        for each in sorted(folder.iterdir())
    }


CHANGES = {
    "write": lambda: put("w"),
    "append": lambda: put("a"),
    "update": lambda: put("r+"),
    "create": lambda: put("x"),
    "truncate": lambda: os.truncate(path(), chance.choice([0, 2])),
    "touch": lambda: path().touch(),
    "mkdir": lambda: path().mkdir(),
    "makedirs": lambda: path().mkdir(parents=True, exist_ok=True),
    "unlink": lambda: path().unlink(),
    "rmdir": lambda: path().rmdir(),
    "rmtree": lambda: shutil.rmtree(path()),
    "rename": lambda: path().rename(path()),
    "replace": replace_whole,
    "symlink": lambda: path().symlink_to(chance.choice(NAMES)),
    "link": lambda: os.link(path(), path(), follow_symlinks=False),
    "copy": lambda: shutil.copy2(path(), path()),
    "enter": enter,
    "read": lambda: read(path()),
}

for turn in range(200):
    if turn == 60 and sys.argv[2:] and "FP4AUDIT_PLAN" in os.environ:
        Path(json.loads(os.environ["FP4AUDIT_PLAN"])["folder"], "alone").touch()
    name = chance.choice(list(CHANGES))
    try:
        result = CHANGES[name]()
    except OSError as error:
        # A rename may be wrong in both ways, and either error will do.
        result = errno.errorcode.get(error.errno, "refused").replace("ENOTEMPTY", "EISDIR")
    print(">", turn, name, result, tree() if turn % 10 == 9 else "")
