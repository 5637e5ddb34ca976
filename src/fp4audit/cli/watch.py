import os
import time
from collections.abc import Callable
from pathlib import Path

import click

from fp4audit import limits
from fp4audit.cli import options
from fp4audit.errors import InputError
from fp4audit.watch import is_watch_folder
from fp4audit.wording import say


@click.command(context_settings={"allow_interspersed_args": False})
@options.path_option(
    "--save",
    metavar="FOLDER",
    default="fp4audit-watch",
    show_default=True,
    help="The campaign's own folder. Give every node and every restart the same one.",
)
@click.option(
    "--every",
    type=click.IntRange(1, limits.STEPS),
    default=200,
    show_default=True,
    metavar="STEPS",
    help="Look at least this often.",
)
@click.option(
    "--on-finding",
    metavar="COMMAND",
    help="A shell command that gets each new finding as JSON on its standard input.",
)
@options.expect_option
@options.config_option
@options.preset_option
@options.ranks_option
@options.step_on_option
@click.argument("command", nargs=-1, required=True, metavar="SCRIPT [ARG]... | -- COMMAND...")
def watch(
    command: tuple[str, ...],
    save: Path,
    every: int,
    on_finding: str | None,
    config: Path | None,
    step_on: str | None,
    **flags: str | None,
) -> None:
    """Run a training job to its own end, and look in now and then.

    The job keeps its streams, signals, files and exit code. New findings go to standard error, and
    `fp4audit report FOLDER` gives the verdict at any time.
    """
    from fp4audit.capture.command import job_command
    from fp4audit.capture.meeting import Task
    from fp4audit.probe.plan import PLAN_VARIABLE, Plan
    from fp4audit.watch import launch

    job = job_command(list(command), "watch")
    options.require_function(step_on)
    if PLAN_VARIABLE in os.environ:
        raise InputError("this job already runs under fp4audit")
    if save.exists() and not save.is_dir():
        raise InputError(f"--save {save}: `watch` needs a folder, and this is a file")
    source = click.get_current_context().get_parameter_source("save")
    is_first = not ((task := Task.of_this_process()) and task.number)
    if is_first and source is click.core.ParameterSource.DEFAULT and is_watch_folder(save):
        say(f"going on with the campaign in {save}; give --save a new folder to begin another")
    # One watcher judges all ranks. The other tasks of an srun go straight to their job.
    if is_first:
        _start_watcher(job, save.absolute(), config, flags, on_finding)
    plan = Plan(str(save.absolute()), "none", step_on=step_on, numerics=True, every=every)
    launch.become(job, plan)


def _start_watcher(
    job: list[str],
    path: Path,
    config: Path | None,
    flags: dict[str, str | None],
    on_finding: str | None,
) -> None:
    from fp4audit.capture.redaction import shareable_command
    from fp4audit.policy.files import find_config, read_config
    from fp4audit.watch import launch
    from fp4audit.watch.folder import Manifest, WatchFolder

    folder = WatchFolder(path)
    manifest = Manifest(shareable_command(job), flags=flags, launched=time.time())
    if config := config or find_config(Path.cwd()):
        manifest.config_name, manifest.config = config.name, read_config(config)
    manifest.settings()
    try:
        if is_watch_folder(path):
            folder.manifest()  # a newer fp4audit's folder is refused
        folder.prepare(manifest)
    except OSError as error:
        say(f"cannot write {path}: {error.strerror}. The job goes on, unwatched while that lasts.")

    def work(is_running: Callable[[], bool]) -> None:
        from fp4audit.watch.command import Command
        from fp4audit.watch.telling import Teller
        from fp4audit.watch.watcher import Watcher

        command = Command(on_finding, is_running) if on_finding else None
        Watcher(folder, manifest, Teller(path, command, manifest.launched)).run(is_running)

    launch.beside(work)
