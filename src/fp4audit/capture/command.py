"""From the words after `check` to the command that starts the job."""

import importlib.util
import os
import re
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import fp4audit.probe
from fp4audit.data import load_rules
from fp4audit.errors import InputError

_PYTHON_SUFFIXES = {".py", ".pyc", ".pyw", ".pyz", ".zip"}
_SHELL_SUFFIXES = {".sh", ".bash", ".sbatch", ".slurm"}


def job_command(words: list[str], verb: str = "check") -> list[str]:
    program = Path(words[0])
    if program.suffix == ".py" or (program.is_file() and not shutil.which(words[0])):
        if not program.is_file():
            raise InputError(f"{program}: no such script")
        _require_python(program)
        return [job_python(), *words]
    if program.name in load_rules("remote")["launchers"]:
        raise InputError(
            f"{program.name} starts the job where fp4audit cannot follow. Put fp4audit inside it: "
            f"{program.name} ... fp4audit {verb} ..."
        )
    if program.name == "nsys" and verb == "check":
        raise InputError("fp4audit starts nsys itself; give it the command without `nsys profile`")
    if not shutil.which(words[0]):
        raise InputError(f"{program}: no such script or command")
    return words


def _require_python(script: Path) -> None:
    """Refuses a file that can neither be started by its name nor be given to Python."""
    if script.suffix in _PYTHON_SUFFIXES:
        return
    with script.open("rb") as file:
        first = file.readline(200).decode(errors="replace").strip()
    named = first[2:].strip() if first.startswith("#!") else None
    if "python" in (named or "") or not (named or script.suffix or "\0" in first):
        return
    interpreter = named or ("bash" if script.suffix in _SHELL_SUFFIXES else "PROGRAM")
    raise InputError(
        f"{script} is neither a Python script nor a command that can be run. Name what runs it: "
        f"-- {interpreter} {script}"
    )


def job_python() -> str:
    """fp4audit's own interpreter if that has torch; it may live in an environment of its own."""
    if importlib.util.find_spec("torch"):
        return sys.executable
    return shutil.which("python3") or sys.executable


def path_with_probe() -> str:
    """The PYTHONPATH under which every interpreter starts the probe."""
    boot = Path(fp4audit.probe.__file__).parent / "boot"
    return os.pathsep.join(filter(None, (str(boot), os.environ.get("PYTHONPATH"))))


def named_paths(command: list[str]) -> list[Path]:
    """Whatever in a command may be a path: also after "=", in a shell's -c, or as a module."""
    words = [
        word
        for argument in command
        for word in (
            argument,
            argument.partition("=")[2],
            *re.split(r"""[\s=,;'"<>|&]""", argument),
        )
    ]
    modules = [after for before, after in pairwise(command) if before == "-m"]
    words += [f"{module.replace('.', '/')}.py" for module in modules]
    return [Path(word) for word in dict.fromkeys(words) if word]
