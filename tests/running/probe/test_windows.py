"""The probe's windows, with real jobs on the CPU: what they leave behind, and further timing."""

import json
import subprocess
import sys
from collections import Counter

import pytest
from scripts import CHECK, PYTHON, notes, torchrun, training, write
from support import JOBS, fp4audit, needs_torch

from fp4audit.audit import store
from fp4audit.capture.run_folder import decode_event
from fp4audit.probe import events

pytestmark = needs_torch
# Constructed: further steps are timed only where NVML finds a GPU.
NVML = """
class NVMLError(Exception): pass
def nvmlDeviceGetCount(): return 1
def nvmlDeviceGetUUID(handle): return "GPU-0"
def __getattr__(name): return lambda *_: None
"""


def many_windows(folder, *arguments):
    command = [sys.executable, JOBS / "many_windows.py", folder, *map(str, arguments)]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    (record,) = folder.glob("*.jsonl")
    return results, list(map(decode_event, record.read_bytes().splitlines()))


def test_a_thousand_windows_leave_torch_as_it_was_and_memory_flat(tmp_path):
    results, record = many_windows(tmp_path, 1000)

    kinds = Counter(map(type, record))
    assert (kinds[events.Calls], kinds[events.Problem]) == (1000, 0)
    assert {sum(each.counts.values()) for each in record if type(each) is events.Calls} == {5}
    assert results["changed"] == []
    (python, resident, _), (python_after, resident_after, _) = results["halfway"], results["end"]
    # The interpreter's own cache of attribute names fills up to about this much.
    assert python_after - python < 300_000
    assert resident_after - resident < 2_000_000


def test_a_window_makes_nothing_compile_again(tmp_path):
    results, _ = many_windows(tmp_path, 6, "compiled")

    assert results["graphs"] == 1


def test_another_thread_may_multiply_as_windows_close(tmp_path):
    _, record = many_windows(tmp_path, 100, "busy_thread")

    assert sum(type(each) is events.Calls for each in record) == 100


def check_with_gpu(folder, line, *options):
    write(folder, "nvml/pynvml.py", NVML)
    write(folder, "launch.sh", f"{line}; echo the launcher went on\n")
    command = (*CHECK, "--save", "run.fp4audit", *options, "--", "bash", "launch.sh")
    path = f"{folder / 'nvml'}:{JOBS.parents[1] / 'src'}"
    result = fp4audit(*command, cwd=folder, env={"PYTHONPATH": path})
    assert "the launcher went on" not in result.stderr
    assert "The job" not in result.gaps.replace("The job did not use the GPU", "")
    return result, store.load(folder / "run.fp4audit")


def test_timed_steps_run_without_hooks_until_they_are_steady(tmp_path):
    hooked = "torch._C._dispatch_has_kernel_for_dispatch_key('aten::mm', 'BackendSelect')"
    training(tmp_path, each_step=f"print('next', step + 1, {hooked}); time.sleep(0.1)")

    result, audit = check_with_gpu(tmp_path, f"{PYTHON} train.py")

    with_hooks = [line.split()[1] for line in result.stderr.splitlines() if line.endswith("True")]
    assert with_hooks == ["2", "3", "4", "5", "6", "7", "8", "12"]
    assert [step.window for step in audit.steps[:23]][:22] == [1] * 8 + [2] * 3 + [3] + [4] * 10
    assert {step.phase for step in audit.steps[12:]} == {"untraced"}
    assert all(step.duration_us > 1e5 for step in audit.steps[12:])
    assert sum(step.duration_us for step in audit.steps[12:]) < 12e6
    assert {gemm.window for gemm in audit.gemms} == {1}


def test_ranks_agree_on_how_long_they_are_timed(tmp_path):
    start = "torch.distributed.init_process_group('gloo'); rank = torch.distributed.get_rank()"
    step = "torch.distributed.all_reduce(torch.ones(1)); time.sleep(rank * (step % 3) / 200)"
    training(tmp_path, before=start, each_step=step)

    _, audit = check_with_gpu(tmp_path, torchrun("--nproc-per-node 2 train.py"))

    steps = Counter(step.rank for step in audit.steps)
    assert 22 <= steps[0] == steps[1] <= 212


@pytest.mark.parametrize(
    ("afterwards", "note"),
    [
        ("pass", ""),
        ("os._exit(0)", ""),
        ("time.sleep(600)", ""),
        ("raise KeyError('eval')", "After its audited steps the job failed: KeyError: 'eval'"),
    ],
)
def test_a_job_that_ends_while_it_is_timed_is_ended_as_ever(tmp_path, afterwards, note):
    training(tmp_path, main=f"train(); {afterwards}", steps=15)

    result, audit = check_with_gpu(tmp_path, f"{PYTHON} train.py", "--timeout", "300")

    assert [bool(step.duration_us) for step in audit.steps[12:]] == [True] * 3
    assert note in notes(result)
    assert ("failed" in notes(result)) == bool(note)


def test_a_job_whose_writes_last_gets_no_further_step(tmp_path):
    training(tmp_path)

    _, audit = check_with_gpu(tmp_path, f"{PYTHON} train.py", "--keep-writes")

    assert len(audit.steps) == 12


def test_rows_need_no_trace(tmp_path):
    fp4audit(*CHECK, "--keep-trace", "--save", "run.fp4audit", training(tmp_path), cwd=tmp_path)
    (trace,) = (tmp_path / "run.trace").glob("*.kineto.json")
    trace.unlink()

    result = fp4audit("report", "--format", "json", tmp_path / "run.trace")

    traced = store.load(tmp_path / "run.fp4audit").gemms
    rows = {(gemm["module"], gemm["pass"], gemm["calls"]) for gemm in result.json["gemms"]}
    assert rows == {(gemm.module, gemm.pass_, 5) for gemm in traced} != set()
    assert (result.code, "The profiler recorded nothing of rank 0" in result.gaps) == (3, True)


@pytest.mark.parametrize("module", ["quantization/float8.py", "elsewhere.py"])
def test_a_framework_whose_settings_are_not_found_is_missing_evidence(tmp_path, module):
    """The first is there, though this job has no use for it."""
    write(tmp_path, f"torchtitan/components/{module}", "")
    write(tmp_path, "torchtitan/__init__.py", "")

    result = fp4audit(*CHECK, training(tmp_path, before="import torchtitan"), cwd=tmp_path)

    assert ("cannot read torchtitan's converters" in result.gaps) == (module == "elsewhere.py")


def test_a_window_may_open_in_the_middle_of_a_backward_pass(tmp_path):
    """As where each weight has its own optimizer, which a hook steps."""
    hooks = """
for weight in (model[0].weight, model[1].weight):
    own = torch.optim.SGD([weight], lr=0.01)
    weight.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
"""

    result = fp4audit(*CHECK, training(tmp_path, before=hooks), cwd=tmp_path)

    assert {(gemm["module"], gemm["calls"]) for gemm in result.json["gemms"]} == {
        ("0", 5),
        ("1", 5),
    }


@pytest.mark.parametrize(("options", "is_missed"), [((), True), (("--warmup", 10), False)])
def test_a_graph_that_is_captured_in_an_untraced_step_is_missing_evidence(
    tmp_path, options, is_missed
):
    """Constructed: without a GPU the capture fails, but only after the probe has seen it begin."""
    capture = """
def capture():
    try: torch.cuda.CUDAGraph.capture_begin(model)
    except Exception: pass
"""
    script = training(tmp_path, before=capture, each_step="step == 9 and capture()")

    result = fp4audit(*CHECK, "--no-numerics", *options, script, cwd=tmp_path)

    assert ("captured in step 10" in result.gaps, "--warmup 10" in result.gaps) == 2 * (is_missed,)
