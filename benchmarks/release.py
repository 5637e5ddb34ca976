"""Runs this checkout and the release side by side, each from a compiled copy of its own."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASE = "450fd7e"


def command_of(version: str, scratch: Path) -> list[str]:
    """`version` is "now" or RELEASE. Where git lacks the release, $RELEASE_TREE names a copy."""
    folder = scratch / version
    tree = ROOT if version == "now" else os.environ.get("RELEASE_TREE")
    if tree:
        for part in ("src", "rules"):
            shutil.copytree(Path(tree, part), folder / part)
    else:
        archive = scratch / f"{version}.tar"
        subprocess.run(["git", "archive", "-o", archive, version], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, folder)
    compileall.compile_dir(folder / "src", quiet=1)
    path = os.pathsep.join(filter(None, (str(folder / "src"), os.environ.get("PYTHONPATH"))))
    return ["env", f"PYTHONPATH={path}", sys.executable, "-m", "fp4audit"]
