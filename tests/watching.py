"""Runs jobs under `watch`, and judges their folder."""

import json
import subprocess
import sys

from support import FP4AUDIT, JOBS, fp4audit

from fp4audit.capture.polling import wait_until

CAMPAIGN = [sys.executable, JOBS / "campaign.py"]
WATCH = [*FP4AUDIT, "watch", "--save", "watch"]


def watch(folder, *arguments, every=10):
    command = ("watch", "--save", "watch", "--every", every, *arguments)
    return fp4audit(*command, cwd=folder)


def watch_and_tell(folder, *arguments):
    """Also gives the findings that reached `--on-finding`."""
    (told := folder / "told").touch()
    watched = watch(folder, "--on-finding", "cat >> told", *arguments)
    return watched, [*map(json.loads, told.read_text().splitlines())]


def campaign(folder, *words, every=10):
    return watch(folder, "--", *CAMPAIGN, *words, every=every)


def start(folder, *arguments, under=()):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = list(map(str, [*under, *WATCH, *arguments]))
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


def read_until(stream, word):
    assert any(word in line for line in stream), f"it never said {word!r}"


def watcher_of(folder):
    def files():
        return list((folder / "watch" / "watchers").glob("*"))

    assert wait_until(files, 60)
    return int(files()[0].name.split("-")[1])


def report(folder, *options):
    return fp4audit("report", "--format", "json", *options, "watch", cwd=folder)


def course(result):
    """Each error and warning: rule, layers, and the steps without, with and again without it."""
    return [
        (each["rule"], each["modules"], each["absent_step"], each["step"], each["cleared_step"])
        for each in result.json["findings"]
        if each["severity"] != "note"
    ]


def marks(result, kind):
    return [each["step"] for each in result.json["campaign"]["marks"] if each["kind"] == kind]


def looked_at(result):
    return [point["step"] for point in result.json["campaign"]["gauges"]]
