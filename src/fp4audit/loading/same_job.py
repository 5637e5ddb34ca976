"""Tells whether several audits can be of one run of one job."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import pairwise
from pathlib import Path

from fp4audit.audit.model import Audit, Gap, Run

# Nodes run at the same time, so only their clocks can set them apart.
_CLOCK_ERROR_S = 2 * 60
# Where it is not known how long a node ran: PyTorch's wait for a missing one.
_LONGEST_WAIT_S = 30 * 60
_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_TORCHRUN = ("TORCHELASTIC_RUN_ID", "MASTER_PORT")
_LIBRARIES = ("torch", "transformer_engine")
_SCRIPT = re.compile(r"[\w.-]+\.py\b|(?<=\s-m )(?!torch\.|accelerate\.|deepspeed\b)[\w.]+")
_SHELL_SCRIPT = re.compile(r"[\w.-]+\.(?:sh|bash|sbatch|slurm)\b")
# A node's part in a script's name, as in node1.sh or run_worker.sh, and its address.
_ROLE = re.compile(r"(?:node|rank|host|master|head|worker)[-_]?\d*")
_ADDRESS = re.compile(r"(?:localhost|\d+(?:\.\d+){3})(?::\d+)?")
# An option that says where a node runs or writes, with its values.
_OF_A_NODE = re.compile(
    r"""(?ix) (?<!\S) (?=-|[^\s=]+=) (?![^\s=]*lora) (?:[^\s=]*[-_.])?
    (?: rank | nodes? | machine | host(?:name)? | addr(?:ess)? | ip | port | master | devices?
      | gpus? | log(?:ging|dir|file)? | out(?:put)? | save | (?:run|exp)[-_]name ) (?:[-_.][^\s=]*)?
    (?: =\S* | (?:\s+[^-\s=][^\s=]*(?!\S))* ) (?!\S)"""
)


@dataclass(frozen=True)
class Origin:
    name: str
    run: Run
    start: float | None
    seconds: float | None  # until its last step, where NVML was read
    recipes: frozenset[str]

    @classmethod
    def of(cls, path: str, audit: Audit) -> "Origin":
        seconds = max((sample.seconds for sample in audit.samples), default=None)
        recipes = frozenset(recipe.name for recipe in audit.recipes)
        # A rehearsal's ranks take turns, however far apart.
        start = None if audit.rehearsal else _timestamp(audit.run.created)
        return cls(Path(path).name, audit.run, start, seconds, recipes)


def other_jobs(origins: Sequence[Origin]) -> list[Gap]:
    """One gap, if any two of these are of different runs."""
    ordered = sorted(origins, key=lambda each: (each.start is None, each.start))
    for number, (before, later) in enumerate(pairwise(ordered)):
        for first in (ordered[0], before) if number else (before,):
            for sign in _differences(first, later):
                message = f"{first.name} and {later.name} seem to be of different runs: {sign}."
                advice = "Give the files of one run, and save each run to a new folder."
                return [Gap(message, advice)]
    return []


def is_repeat(earlier: Run, later: Run) -> bool:
    """Whether one job of Slurm ran the same program under the same settings both times."""
    of_attempt = (*_TORCHRUN, "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    names = {*earlier.settings, *later.settings}.difference(of_attempt)
    is_alike = all(_agree(earlier, later, name) for name in names)
    return "SLURM_JOB_ID" in names and is_alike and earlier.command == later.command


def _differences(first: Origin, later: Origin) -> Iterator[str]:
    a, b = first.run, later.run
    if first.start and later.start:
        yield from _other_launch(a, b)
        is_one_step = all(a.settings.get(name) and _agree(a, b, name) for name in _SLURM_STEP)
        slack = _LONGEST_WAIT_S if is_one_step or first.seconds is None else _CLOCK_ERROR_S
        if later.start - first.start - (first.seconds or 0) > slack:
            yield f"one began at {a.created}, and had ended when the other began at {b.created}"
    if a.is_probed != b.is_probed:
        yield "only one was made by `check`"
    if not a.is_probed:
        return
    if a.command != b.command and _differ(_program(a), _program(b)):
        yield f"one ran `{a.command}`, the other `{b.command}`"
    if first.recipes and later.recipes and first.recipes.isdisjoint(later.recipes):
        yield f"one used {min(first.recipes)}, the other {min(later.recipes)}"
    if _differ(a.compute_capability, b.compute_capability):
        yield f"one ran on {a.gpu}, the other on {b.gpu}"
    for library in _LIBRARIES:
        if _differ(a.versions.get(library), b.versions.get(library)):
            yield f"one had {library} {a.versions[library]}, the other {b.versions[library]}"


def _other_launch(a: Run, b: Run) -> Iterator[str]:
    """Names the signs of two launches. Slurm jobs that meet under one id of torchrun are one."""
    has_id = a.settings.get(_TORCHRUN[0], "none") != "none"
    have_met = has_id and all(_agree(a, b, name) for name in _TORCHRUN)
    is_one_job = "SLURM_JOB_ID" in a.settings and _agree(a, b, "SLURM_JOB_ID")
    for name in (*_TORCHRUN, *(_SLURM_STEP if is_one_job or not have_met else ())):
        if _differ(a.settings.get(name), b.settings.get(name)):
            yield f"one had {name}={a.settings[name]}, the other {b.settings[name]}"
    restarts = [run.settings.get("SLURM_RESTART_COUNT", "0") for run in (a, b)]
    if is_one_job and _differ(*restarts):
        yield f"one had SLURM_RESTART_COUNT={restarts[0]}, the other {restarts[1]}"


def _agree(a: Run, b: Run, name: str) -> bool:
    return a.settings.get(name) == b.settings.get(name)


def _differ(a: str | None, b: str | None) -> bool:
    return bool(a and b and a != b)


def _program(run: Run) -> str:
    """The script or module and its arguments, or else the command. Launchers differ by node."""
    command = (run.command or "").replace("'", "")
    if script := _SCRIPT.search(command):
        command = command[script.start() :]
    elif script := _SHELL_SCRIPT.search(command):
        command = _ROLE.sub("", script[0]) + command[script.end() :]
    words = _OF_A_NODE.sub("", command).split()

    def may_name_the_node(word: str) -> bool:
        is_number = word.isdecimal() and len(word) < 8 and int(word) < (run.world_size or 1000)
        return is_number or bool(_ADDRESS.fullmatch(word) or _ROLE.fullmatch(word))

    return " ".join(
        word
        for before, word in pairwise(["", *words])
        if before.startswith("-") or not may_name_the_node(word)
    )


def _timestamp(created: str | None) -> float | None:
    try:
        moment = datetime.fromisoformat((created or "").replace("Z", "+00:00"))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
