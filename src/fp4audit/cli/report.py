from pathlib import Path
from typing import Any

import click

from fp4audit.capture.destinations import files_read
from fp4audit.cli.judging import Judging, judging_options, pause_garbage_collection
from fp4audit.cli.options import path_argument, path_option
from fp4audit.cli.output import MERGED, with_settings
from fp4audit.watch import campaign_among


@click.command()
@judging_options
@path_option("--nsys", "nsys_path", metavar="PATH", help="The nsys that exports .nsys-rep files.")
@path_argument("paths", nargs=-1, required=True, metavar="PATH...")
def report(paths: tuple[Path, ...], nsys_path: Path | None, **options: Any) -> None:
    """Judge saved audits, runs, traces or logs. Several paths, or a folder, are one job.

    Reads audits, runs that `check` kept or packed, the folder of `watch`, Nsight Systems reports
    and SQLite exports, PyTorch profiler traces, tables of `nsys stats` and torch.profiler, and
    cuBLASLt and Transformer Engine logs, plain or compressed.
    """
    pause_garbage_collection()
    from fp4audit.audit import store
    from fp4audit.cli.progress import ProgressLine
    from fp4audit.kernels.classifier import Classifier
    from fp4audit.loading.inputs import load_job

    judging = Judging(**options)
    # An earlier merge in a folder that is read becomes part of the new one.
    merge = judging.save_path(MERGED) if judging.saves_in_folder else None
    inputs = with_settings((path for path in files_read(paths) if path != merge), judging.config)
    judging.reports.remove_earlier_verdicts(inputs)
    settings = judging.prepare(inputs, MERGED)
    if campaign := campaign_among(paths):
        judging.conclude_campaign(campaign, settings)
    with ProgressLine() as progress:
        audit = load_job(paths, Classifier(settings.kernels), nsys_path, progress.begin)
    if judging.share:  # first, since it may still refuse
        from fp4audit.loading import scrub

        scrub.pack(paths, judging.share)
    if judging.save:
        store.save(audit, judging.save_path(MERGED))
    judging.conclude(audit, settings)
