"""One run of `check` or `preview`, from the command to its run folder."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from textwrap import shorten

from fp4audit import __version__
from fp4audit.capture import nsys
from fp4audit.capture.job import run_job
from fp4audit.capture.meeting import Meeting
from fp4audit.capture.nvml import Sampler
from fp4audit.capture.progress import Progress
from fp4audit.capture.protection import Protection
from fp4audit.capture.redaction import shareable_command
from fp4audit.capture.run_folder import NO_NSYS, NSYS_REPORT, UNDER_NSYS, Ending, Manifest
from fp4audit.errors import InputError
from fp4audit.probe.plan import Plan
from fp4audit.wording import Say, count, say

_FURTHER_STEPS = 200


def capture(
    command: list[str],
    plan: Plan,
    nsys_path: Path | None,
    timeout_s: float,
    say: Say = say,
    nsys_options: Sequence[str] = (),
    rehearsed: list[int] | None = None,
    protection: Protection | None = None,
    meeting: Meeting | None = None,
) -> tuple[Ending, Progress]:
    """Run the job, and make `plan.folder` its run folder. `plan.profiler` may be "auto"."""
    if not timeout_s > 0:  # nan passes a check of its range, and would never expire
        raise InputError(f"--timeout {timeout_s}: write a positive number of seconds")
    nsys_path = nsys.find_nsys(nsys_path) if plan.profiler in ("auto", "nsys") else None
    nsys.require_compatible(nsys_options)
    if nsys_options and not nsys_path:
        raise InputError("--nsys-option needs nsys, which was not found or not chosen")
    options = nsys.chosen_options(nsys_path, nsys_options) if nsys_path else []
    report = Path(plan.folder, NSYS_REPORT)
    wrapper = nsys.profile_command(nsys_path, options, report) if nsys_path else []
    asked, profiler = plan.profiler, "nsys" if nsys_path else "none" if plan.preview else "torch"
    wraps_launcher = "LOCAL_WORLD_SIZE" not in os.environ and plan.rank is None
    plan = replace(plan, profiler=profiler, wraps_launcher=wraps_launcher)
    progress = Progress(plan, say)
    manifest = Manifest(
        shareable_command(command),
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        started=time.time(),
        plan=replace(plan, folder="", mail=None),
        ending=Ending(UNDER_NSYS if nsys.is_under_nsys() else NO_NSYS),
        versions={"fp4audit": __version__},
        hardware_tracing=bool(nsys_path and nsys.may_trace_in_hardware(nsys_path, options)),
        rehearsed=rehearsed,
    )
    if plan.preview or (not nsys.is_under_nsys() and asked in ("auto", profiler)):
        if asked == "auto" and nsys_path is None:
            say("nsys was not found, so torch.profiler records instead")
        with Sampler(progress.gpus) as sampler:
            needs_gpu = not plan.preview
            if sampler.problem and needs_gpu:
                say(f"no NVIDIA GPU was found ({sampler.problem}); this run cannot pass")
            has_gpu = needs_gpu and not sampler.problem
            # A job whose writes last gets no step that the verdict can do without.
            if has_gpu and plan.protected and plan.rank is None:
                progress.plan = replace(plan, further_steps=_FURTHER_STEPS)
            say(_announcement(manifest.command, plan))
            manifest.ending, manifest.files = run_job(
                command, progress, wrapper, timeout_s, has_gpu, say, protection, meeting
            )
        manifest.readings, manifest.gpu_problem = sampler.readings, sampler.problem
        manifest.versions |= {"driver": sampler.driver} if sampler.driver else {}
    manifest.save(Path(plan.folder))
    return manifest.ending, progress


def _announcement(command: str, plan: Plan) -> str:
    command, steps = shorten(command, 100), count(plan.total_steps, "step")
    if plan.rank is None:
        what = f"running `{command}` for {steps}"
    else:
        what = f"rehearsing rank {plan.rank} of {plan.world_size} for {steps}: `{command}`"
    if plan.protected:
        return f"{what}. Nothing that it writes will last."
    return f"{what}. Whatever it writes, such as checkpoints and logs, will last."
