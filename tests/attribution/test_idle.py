"""Idle time by cause, on constructed hosts. test_recorded_idle.py has real ones."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, fp4audit, recording, report_on, saved
from traces import FP8, ConstructedKineto, export_of

from fp4audit.attribution.calls import Attributor
from fp4audit.attribution.idle import idle_times
from fp4audit.audit.model import IdleTime
from fp4audit.capture.run_folder import MANIFEST, NSYS_EXPORT
from fp4audit.kernels.classifier import Classifier
from fp4audit.loading import scrub
from fp4audit.probe import events
from fp4audit.probe.events import COLLECTING, LOADING, OTHER_WORK, HostWork
from fp4audit.probe.folders import KINETO_SUFFIX
from fp4audit.probe.labels import label
from fp4audit.readers import kineto
from fp4audit.readers.run_folder import ProcessRecord, RunFolder, read_trace

EPOCH_S, LOOK_US = 1.8e9, 5000


class Job(ConstructedKineto):
    """Constructed: a host that launches into a queue, and is looked at. Times are microseconds."""

    def __init__(self):
        super().__init__()
        self.free, self.record = 0, ProcessRecord(self.pid)

    def work(self, time, line=None, kind=OTHER_WORK):
        looks = range(self.now + -self.now % LOOK_US, self.now + time, LOOK_US)
        spans = (
            [(self.now, self.now + time)] if kind == COLLECTING else zip(looks, looks, strict=True)
        )
        self.record.add(
            HostWork(kind, line, [(EPOCH_S + a / 1e6, EPOCH_S + b / 1e6) for a, b in spans])
        )
        self.now += time

    def launch(self, host, gpu, times=1, delay=0):
        for _ in range(times):
            self.work(host, "model.py:1")
            self.ids += 1
            ids, start = {"correlation": self.ids}, max(self.now + delay, self.free)
            self._add("cuda_runtime", "cudaLaunchKernel", self.pid, 1, self.now, 1, ids)
            self._add("kernel", FP8, 0, 7, start, gpu, ids)
            self.free = start + gpu

    def wait(self, line):
        time = max(self.free - self.now, 5)
        self._add("cuda_runtime", "cudaStreamSynchronize", self.pid, 1, self.now, time, {})
        self.work(time, line)

    def causes(self, step, folder):
        """Runs six steps, of which the first is warm-up."""
        for self.number in range(1, 7):
            step(self)
            self.record.add(events.Step(self.number, self.number, "", EPOCH_S + self.now / 1e6))
            with self.range(label("step", self.number)):
                pass
        attributor = Attributor(kineto.read(self.save(folder)), Classifier())
        rows = idle_times(self.record, attributor, range(2, 7))
        return {
            row.cause: (round(row.step_us / 1000), row.source) for row in rows if row.step_us > 500
        }


def after(pause):
    def step(job):
        pause(job)
        job.launch(10, 1000, times=30)
        job.wait("train.py:9")

    return step


def in_optimizer(job):
    with job.range(label("optimizer", 0)):
        job.work(20_000, "train.py:4")


def in_gloo(job):
    job.record.add(events.Collective(0, "all_reduce", "float32", 32, 2, "", False, None, [], []))
    with job.range(label("collective", 0)):
        job.work(20_000, "train.py:4")


def item_in_each_block(job):
    for _ in range(12):
        job.launch(500, 1700)
        job.wait("model.py:7")
    job.launch(10, 1000, times=60)
    job.wait("train.py:9")  # by far the longer wait, but the cheaper one


def late_anyway(job):
    job.launch(300, 100, times=100)
    job.wait("train.py:9")


@pytest.mark.parametrize(
    ("step", "causes"),
    [
        (after(lambda job: None), {}),
        (after(lambda job: job.work(20_000, "a.py:3", LOADING)), {"data-loading": (20, "a.py:3")}),
        (after(lambda job: job.work(20_000, "a.py:3")), {"other-work": (20, "a.py:3")}),
        (after(lambda job: job.work(20_000, None, COLLECTING)), {"garbage-collection": (20, None)}),
        (after(in_optimizer), {"optimizer": (20, "train.py:4")}),
        (item_in_each_block, {"synchronization": (6, "model.py:7")}),
        (late_anyway, {"launches": (20, None)}),
        # None of these is the host's doing in a usual step.
        (after(in_gloo), {}),
        (after(lambda job: job.launch(10, 10, delay=20_000)), {}),
        (after(lambda job: job.work(200_000 * (job.number == 4), None, COLLECTING)), {}),
    ],
)
def test_a_constructed_job_is_told_its_cause_and_line(tmp_path, step, causes):
    assert Job().causes(step, tmp_path) == causes


def test_a_loader_that_the_queue_hides_costs_nothing(tmp_path):
    def step(job):
        job.launch(10, 1000, times=30)
        job.work(20_000, "a.py:3", LOADING)

    assert Job().causes(step, tmp_path) == {}


def small_gemms(folder):
    shutil.unpack_archive(ROOT / "tests" / "data" / "step" / "small_gemms.tar.xz", folder)
    return next(folder.rglob(MANIFEST)).parent


def test_a_real_launch_bound_run_is_told_so_once_its_host_was_looked_at(tmp_path):
    run = small_gemms(tmp_path)
    # The other processes on its GPU were waiting for their turn.
    replace(RunFolder(run).manifest, readings=[], constructed="by a test").save(run)
    unsplit = fp4audit("report", "--format", "json", run).json["idle"]
    (record,) = (each for each in RunFolder(run).records if each.steps)
    looks = np.arange(record.steps[0].time, record.steps[-1].time, 0.005).tolist()
    with (run / f"{record.pid}.jsonl").open("a") as file:
        file.write(HostWork(OTHER_WORK, "model.py:43", [(each, each) for each in looks]).encode())

    result = fp4audit("report", "--format", "json", run)

    (finding,), idle = result.findings("host-bound"), result.json["idle"]
    assert (unsplit, [each["cause"] for each in idle]) == ([], ["launches", "optimizer"])
    assert sum(each["step_us"] for each in idle) == pytest.approx(
        result.json["step_budget_us"]["idle"]
    )
    assert finding["cause"] == "the host launches kernels more slowly than the GPU runs them"
    assert "CUDA graphs" in finding["fix"]


def test_the_waits_of_a_real_export_are_read_and_survive_sharing(tmp_path):
    run = small_gemms(tmp_path)
    export_of("te_fp8_healthy", tmp_path).replace(run / NSYS_EXPORT)
    job = Job()
    job.wait("train.py:9")
    job.save(run, f"{job.pid}{KINETO_SUFFIX}")

    scrub.pack([run], tmp_path / "shared.tar.xz")
    shutil.unpack_archive(tmp_path / "shared.tar.xz", tmp_path / "shared")

    before, again = (
        [read_trace(path) for path in RunFolder(folder).trace_files()]
        for folder in (run, tmp_path / "shared" / "runs" / "0")
    )
    process, start, end = before[0].waits
    # It copies and synchronizes 14 times, and its loss.item() waits for most of a backward pass.
    assert (len(process), set(process)) == (28, set(before[0].kernels.process))
    assert (end - start > 10_000_000).sum() >= 11
    assert before[1].waits.tolist() == [[job.pid], [0], [5000]]
    assert [each.waits.tolist() for each in again] == [each.waits.tolist() for each in before]


def idle_for(*rows, name="small_gemms"):
    audit = recording(name)
    audit.idle_times = [IdleTime(0, *row) for row in rows]
    return replace(audit, format=None)


@pytest.mark.parametrize(
    ("cause", "said", "fix"),
    [
        ("data-loading", "data loader", "num_workers"),
        ("synchronization", ".item()", "keep such values on the GPU"),
        ("optimizer", "optimizer", "fused=True"),
        ("garbage-collection", "garbage collector", "gc.freeze()"),
        ("other-work", "not known", "if the host loads data there"),
    ],
)
def test_the_largest_cause_gives_the_line_and_the_fix(tmp_path, cause, said, fix):
    result = report_on(idle_for((cause, 90_000, "a.py:3"), ("launches", 1000)), tmp_path)

    (finding,) = result.findings("host-bound")
    (held,) = (each for each in result.json["whole_step"]["held_back_by"] if each["key"] == "idle")
    assert said in finding["cause"] and finding["cause"].endswith(", at a.py:3")
    assert (finding["source"], held["fix"]) == ("a.py:3", finding["fix"])
    assert fix in finding["fix"] and "a.py:3" in held["what"]


def test_tracing_stretches_launches_and_not_a_loader(tmp_path):
    audit = idle_for(("launches", 90_000), ("data-loading", 5000, "a.py:3"))

    text = fp4audit("report", saved(audit, tmp_path), env={"COLUMNS": "100"}).text

    assert "cause the host launches kernels more slowly" in text
    assert "data loading 5.0 ms (a.py:3)" in text


def test_idle_time_that_the_trace_did_not_show_is_not_guessed_at(tmp_path):
    (finding,) = report_on(idle_for(("launches", 1000)), tmp_path).findings("host-bound")

    assert finding["cause"].startswith("not known")


def test_a_busy_gpu_raises_no_alarm_whatever_its_little_idle_time_is_from(tmp_path):
    audit = idle_for(("synchronization", 3000, "a.py:3"), name="clean_current")

    result = report_on(audit, tmp_path)

    assert (result.code, result.findings("host-bound")) == (0, [])
    assert "a.py:3" not in json.dumps(result.json["findings"])
