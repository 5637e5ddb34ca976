"""Explains a run that did not go to plan: the cause, and the next step."""

import re
import signal
from collections.abc import Iterator
from dataclasses import replace

from fp4audit.attribution.rehearsal import crash_advice, refusals
from fp4audit.attribution.side_effects import side_effects
from fp4audit.audit.model import EARLY_END, LOST_PEER, Audit, Gap, Note
from fp4audit.capture.last_words import is_launchers_report
from fp4audit.capture.nsys import INSTALL_ADVICE
from fp4audit.capture.run_folder import (
    ABANDONED,
    CALLED_OFF,
    NO_NSYS,
    REFUSED,
    STALLED,
    STEPLESS,
    UNDER_NSYS,
    UNGUARDED,
    UNOBSERVED,
    UNRECORDED,
    Manifest,
)
from fp4audit.data import load_rules
from fp4audit.guard.orders import STARTED
from fp4audit.probe.events import Finished, Step
from fp4audit.readers.run_folder import ProcessRecord, RunFolder
from fp4audit.wording import some

_REFUSALS = {
    UNDER_NSYS: (
        "fp4audit is itself running under nsys; nothing was started.",
        "Run fp4audit without the outer nsys, or give that profile to `fp4audit report`.",
    ),
    NO_NSYS: ("nsys was not found; nothing was started.", INSTALL_ADVICE),
}
_NO_STEP_ADVICE = (
    "A step is an optimizer step, or else a backward pass; "
    "name another with --step-on MODULE:FUNCTION."
)
_NO_PROBE_ADVICE = (
    "It enters through PYTHONPATH, so a launcher must add to that rather than reset it. Run "
    "fp4audit inside the container and on the node that trains, with Python 3.10 or newer, and "
    "without python's -I, -E or -S."
)
_PATIENCE_ADVICE = (
    "If this was only its start-up, raise --timeout, which makes `check` wait longer."
)


def diagnose(audit: Audit, folder: RunFolder, trainers: list[ProcessRecord]) -> None:
    """Add the gaps that explain the others, before those."""
    manifest = folder.manifest
    plan, ending, gpu_problem = manifest.plan, manifest.ending, manifest.gpu_problem
    steps = min((record.step_count for record in trainers), default=0)
    ends = _early_end(folder, steps)
    causes = [replace(gap, topic=gap.topic or EARLY_END, time=ending.time) for gap in ends]
    if plan.preview:
        audit.notes += side_effects(folder)
        # A script need not step its optimizer: one backward pass is enough.
        has_run = audit.previews or any(record.of(Step) for record in folder.records)
        audit.gaps[:0] = [] if has_run and ending.has_exited_well else causes
        return
    has_ended_well = not causes
    has_crashed = ending.reason == "exited" and (ending.exit_code or ending.hidden_failure)
    if ending.profiler_failure:
        causes.insert(len(causes) if has_crashed else 0, _profiler_failure(folder))
    if gpu_problem and not audit.kernels:
        advice = "Run `check` on a GPU machine. `report` judges saved audits anywhere."
        causes.append(Gap(f"No NVIDIA GPU was found ({gpu_problem}).", advice))
    elif trainers and not (audit.kernels or has_crashed or ending.profiler_failure):
        causes.append(_no_kernels(manifest, trainers))
    if has_ended_well and steps < plan.total_steps:
        message = (
            f"The job ended by itself after {steps} steps; a full audit takes {plan.total_steps}."
        )
        audit.notes.append(Note(message))
    audit.notes += side_effects(folder)
    audit.gaps[:0] = causes


def _early_end(folder: RunFolder, steps: int) -> Iterator[Gap]:
    plan, ending, files = folder.manifest.plan, folder.manifest.ending, folder.manifest.files
    when = f"after {steps} of {max(steps, plan.total_steps)} steps"
    if not ending.has_started:
        yield Gap(*_REFUSALS[ending.reason])
    elif ending.reason == "interrupted":
        yield Gap(f"Interrupted {when}.", "Run it again and let it finish.")
    elif ending.reason == CALLED_OFF:
        yield Gap(f"The job was stopped {when}: it had failed in another task.", topic=LOST_PEER)
    elif ending.unobserved and not steps and not (ending.reason == "exited" and ending.exit_code):
        was_stopped = ending.reason == UNOBSERVED
        yield Gap(
            f"The probe was never loaded in `{ending.unobserved}`"
            + (", so the job was stopped." if was_stopped else "."),
            f"{_NO_PROBE_ADVICE} {_PATIENCE_ADVICE}" if was_stopped else _NO_PROBE_ADVICE,
        )
    elif ending.reason == REFUSED:
        yield from refusals(folder) or [Gap("The rehearsal was stopped.")]
    elif ending.reason == STALLED:
        yield Gap(
            f"The rehearsal was stopped {when}: the job was idle, as if waiting for another rank.",
            "Its output shows where. If it waits for rank 0's files, rehearse rank 0 too. If it "
            "was only slow, raise --timeout.",
        )
    elif ending.reason == STEPLESS:
        yield Gap(
            "The job was stopped: it kept running GEMMs, but no training step was found.",
            f"{_NO_STEP_ADVICE} {_PATIENCE_ADVICE}",
        )
    elif ending.reason == UNRECORDED:
        yield Gap(
            f"The job was stopped {when}: the probe could not write its record.",
            "Make room in the temporary folder, or name another with TMPDIR.",
        )
    elif ending.reason == UNGUARDED:
        yield Gap(
            f"The job was stopped {when}: the process that protects its files was killed.",
            "No old file has changed. If the machine ran out of memory, dmesg says so.",
        )
    elif launchers := [name for name, change in files.items() if change == STARTED and not steps]:
        yield Gap(
            f"The job was kept from running {some(launchers)}, which starts processes where "
            "fp4audit can neither see them nor protect your files.",
            f"Put fp4audit inside it: {launchers[0]} ... fp4audit check ...",
        )
    elif ending.reason == ABANDONED:
        yield Gap(
            f"The command returned {when}, and left the training running in the background.",
            "Run it in the foreground, or end the script with `wait`.",
        )
    elif ending.reason == "timeout":
        advice = "Its output shows where it was. Raise --timeout if it is only slow."
        yield Gap(f"The job timed out {when}.", advice if steps else f"{advice} {_NO_STEP_ADVICE}")
    elif ending.reason == "finished":
        if steps < plan.total_steps or not any(each.of(Finished) for each in folder.records):
            yield Gap(f"The probe's record is cut short {when}.", "Copy the whole run again.")
    elif ending.exit_code or ending.hidden_failure:
        yield _crash(folder, when)
    elif ending.exit_code is None and ending.profiler_failure:
        return
    elif not folder.has_probe:
        yield Gap("The probe was never loaded.", _NO_PROBE_ADVICE)
    elif not steps:
        yield Gap("The job ended before its first training step.", _NO_STEP_ADVICE)
    elif steps <= plan.warmup and not plan.preview:
        yield Gap(
            f"The job ended after {steps} steps, before any was measured.",
            f"Let it run {plan.total_steps} steps, or lower --warmup (now {plan.warmup}).",
        )


def _crash(folder: RunFolder, when: str) -> Gap:
    ending = folder.manifest.ending
    # An exit code says more than the probe's guess that a process was killed.
    is_exception = re.match(r"[\w.]+:", ending.hidden_failure or "")
    told = ending.hidden_failure if is_exception or not ending.exit_code else None
    # A launcher may keep its ranks' output to itself.
    printed = None if is_exception and is_launchers_report(ending.error or "") else ending.error
    if error := printed or told:
        row = next(r for r in load_rules("crashes")["crash"] if re.search(r["match"], error, re.I))
        advice = crash_advice(folder.manifest, error) or row["advice"]
        topic = LOST_PEER if row.get("lost_peer") else None
        return Gap(f"The job {row.get('verb', 'crashed')} {when}: {error[:1000]}", advice, topic)
    if ending.exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL):
        advice = "That is how the system ends a process that runs out of memory; see dmesg."
        return Gap(f"The job was killed {when}.", advice)
    if ending.was_silent and not folder.has_probe and (said := ending.profiler_said):
        return Gap(f"The job did not start. nsys said: {said}", "Try --profiler torch.")
    return Gap(f"The job failed with exit code {ending.exit_code} {when}.", "See the job's output.")


def _profiler_failure(folder: RunFolder) -> Gap:
    ending = folder.manifest.ending
    said = f" nsys said: {ending.profiler_said}" if ending.profiler_said else ""
    return Gap(
        f"The profiler failed, not the job: nsys {ending.profiler_failure}.{said}",
        "Run `fp4audit doctor`, measure fewer --steps, or try --profiler torch.",
    )


def _no_kernels(manifest: Manifest, trainers: list[ProcessRecord]) -> Gap:
    if not any(record.process.gpu for record in trainers):
        return Gap("The job did not use the GPU.", "Check its device and CUDA_VISIBLE_DEVICES.")
    other = "torch" if manifest.plan.profiler == "nsys" else "nsys"
    said = manifest.ending.profiler_said
    message = "The profiler recorded no kernels." + (f" nsys said: {said}" if said else "")
    if manifest.hardware_tracing:
        advice = "Its hardware tracing is known to do so on Blackwell; trace cuda-sw, not cuda."
        return Gap(message, advice)
    cause = "An nsys that is older than the driver or the GPU does so. " if other == "torch" else ""
    return Gap(message, f"{cause}Run `fp4audit doctor`, or try --profiler {other}.")
