"""Campaigns of jobs/delayed.py, which run on the CPU and with Transformer Engine alike."""

from support import JOBS
from watching import course, report, watch

# The job's arguments in each launch, and the first look that can vouch for its delayed scales.
HEALTHY = {
    "in-a-look": (["28 21"], 25),
    "just-before-a-look": (["38 30"], 35),
    "from-high-precision": (["18 12 from_high"], 16),
    "at-a-resume": (["22 99", "28 21"], 25),
    "at-a-resume-before-it-was-on": (["33 23", "28 21"], 25),
    "kept-at-a-resume": (["22 1", "28 1"], 22),
}
FORGETFUL = ["22 1", "28 1 forgets"]


def report_on(launches, folder, *words, every=10):
    for line in launches:
        watched = watch(folder, JOBS / "delayed.py", *line.split(), *words, every=every)
        assert watched.code == 0, watched.stderr
    return report(folder)


def wrong_results(result):
    return [(absent, step) for rule, _, absent, step, _ in course(result) if rule == "wrong-result"]
