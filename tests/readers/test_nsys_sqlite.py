import sqlite3
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from traces import export_of

from fp4audit.attribution.ranges import innermost
from fp4audit.errors import InputError
from fp4audit.kernels.classifier import Classifier
from fp4audit.readers.nsys_sqlite import read
from fp4audit.readers.trace import ABSENT

TABLES = {
    "strings": "StringIds (id INTEGER PRIMARY KEY, value TEXT)",
    "kernels": "CUPTI_ACTIVITY_KIND_KERNEL"
    " (start, end, globalPid, correlationId, graphNodeId, demangledName)",
    "calls": "CUPTI_ACTIVITY_KIND_RUNTIME (start, globalTid, correlationId)",
    "nodes": "CUDA_GRAPH_NODE_EVENTS (start, globalTid, graphNodeId, originalGraphNodeId)",
    "nvtx": "NVTX_EVENTS (eventType, start, end, text, textId, globalTid, endGlobalTid)",
    "diagnostics": "DIAGNOSTIC_EVENT (severity, text)",
}


def global_id(pid, tid=0):
    return 1 << 48 | pid << 24 | tid


PROCESS, MAIN, BACKWARD = global_id(10), global_id(10, 1), global_id(10, 2)


def export(folder, **tables):
    path = folder / "trace 100%?.sqlite"  # needs quoting in a URI
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA synchronous = OFF")
        for key, rows in {"strings": [(1, "kernel"), (2, "registered")], **tables}.items():
            db.execute(f"CREATE TABLE {TABLES[key]}")
            for row in rows:
                marks = ",".join("?" * len(row))
                db.execute(f"INSERT INTO {TABLES[key].split()[0]} VALUES ({marks})", row)
        db.commit()
    return path


def origins(trace):
    kernels = trace.kernels
    return np.stack([kernels.launched, kernels.origin_thread, kernels.origin_time], 1).tolist()


@pytest.mark.parametrize(
    ("name", "gemms"),
    [
        ("te_fp8_healthy", {"fp8": 576, "bf16": 36}),
        ("te_fp8_one_layer_bf16", {"fp8": 432, "bf16": 180}),
        ("te_fp8_cuda_graphs", {"fp8": 540, "bf16": 216}),
        ("te_fp8_long", {"fp8": 19_200, "bf16": 300}),
    ],
)
def test_recorded_runs(tmp_path, name, gemms):
    trace = read(export_of(name, tmp_path))
    classes = list(map(Classifier().classify, trace.kernel_names))
    counts = Counter(classes[name].precision for name in trace.kernels.name)
    assert {precision: counts[precision] for precision in gemms} == gemms
    assert not any("unrecognised" in kernel.tags for kernel in classes)
    assert (trace.gpu, trace.compute_capability) == ("NVIDIA H200", "9.0")
    assert (trace.producer, trace.gaps) == ("Nsight Systems 2025.3.2", [])

    # Replayed or not, each FP8 GEMM comes from within one of TE's GEMM calls.
    is_fp8 = np.array([kernel.precision == "fp8" for kernel in classes])[trace.kernels.name]
    is_call = np.array(["nvte_cublas_gemm" in name for name in trace.range_names])
    points = trace.kernels.origin_thread[is_fp8], trace.kernels.origin_time[is_fp8]
    assert ABSENT not in innermost(trace.ranges, is_call[trace.ranges.name], *points)


def test_recorded_processes_whose_correlation_ids_collide(tmp_path):
    kernels = read(export_of("public_hopper_bf16_two_processes", tmp_path)).kernels
    joined = kernels.launched != ABSENT
    assert (len(kernels), joined.sum(), len(set(kernels.process))) == (4010, 3986, 2)
    assert np.array_equal(kernels.origin_thread[joined] >> 24 & 0xFFFFFF, kernels.process[joined])


def test_recorded_whole_graph_tracing_is_a_gap(tmp_path):
    trace = read(export_of("public_gb200_graph_only", tmp_path))
    ((_, fix),) = trace.gaps
    assert "--cuda-graph-trace=node" in fix
    assert (len(trace.kernels), trace.compute_capability) == (0, "10.0")


def test_recorded_schema_of_2023(tmp_path):
    trace = read(export_of("public_v100_schema_2023", tmp_path))
    assert (len(trace.kernels), len(trace.ranges)) == (1, 0)
    assert trace.producer == "Nsight Systems 2023.1.2"


PIDS, IDS = st.integers(10, 12), st.none() | st.integers(1, 8)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(PIDS, IDS), max_size=20),
    st.lists(st.tuples(st.integers(0, 999), PIDS, st.integers(1, 2), IDS), max_size=30),
)
def test_launches_agree_with_a_naive_join(tmp_path_factory, kernels, calls):
    def naive(pid, correlation):
        matching = [call for call in calls if call[1] == pid and call[3] == correlation]
        if correlation is None or not matching:
            return [ABSENT] * 3
        time, _, tid, _ = min(matching, key=lambda call: call[0])
        return [time, global_id(pid, tid), time]

    path = export(
        tmp_path_factory.mktemp("export"),
        kernels=[(0, 1, global_id(pid), correlation, None, 1) for pid, correlation in kernels],
        calls=[(time, global_id(pid, tid), correlation) for time, pid, tid, correlation in calls],
    )
    trace = read(path)
    assert origins(trace) == [naive(*kernel) for kernel in kernels]
    assert trace.kernels.process.tolist() == [pid for pid, _ in kernels]


def test_a_kernel_without_a_process_belongs_to_the_only_one(tmp_path):
    trace = read(export(tmp_path, kernels=[(9, 10, None, 5, None, 1)], calls=[(3, MAIN, 5)]))
    assert (trace.kernels.process.tolist(), origins(trace)) == ([10], [[3, MAIN, 3]])


def test_replayed_kernels_lead_back_to_their_capture(tmp_path):
    nodes = [
        (1, global_id(11, 1), 100, None),  # the same id in another process
        (5, BACKWARD, 100, None),
        (6, MAIN, 200, None),
        (7, MAIN, 200, 100),  # instantiated
        (8, MAIN, 300, 200),  # cloned
        (9, MAIN, 400, 999),  # captured before the recording
        (9, MAIN, 500, 501),
        (9, MAIN, 501, 500),  # a cycle
    ]
    kernels = [(60, 70, PROCESS, 1, node, 1) for node in (200, 300, 400, 500, 600, None)]
    trace = read(export(tmp_path, kernels=kernels, calls=[(50, MAIN, 1)], nodes=nodes))
    assert origins(trace) == [[50, BACKWARD, 5]] * 2 + [[50, MAIN, 50]] * 4


def test_ranges_need_no_kernel_table(tmp_path):
    events = [
        (75, -5, None, "a domain", None, MAIN, None),
        (59, 1, 9, "pushed", None, MAIN, None),
        (59, 2, 3, None, 2, BACKWARD, None),
        (59, 3, 4, "registered", None, BACKWARD, None),
        (60, 4, 6, "one thread", None, MAIN, MAIN),
        (60, 4, 6, "two threads", None, MAIN, BACKWARD),
        (34, 5, None, "mark " * 2000, None, MAIN, None),
        (59, 7, None, "never closed", None, MAIN, None),
    ]
    trace = read(export(tmp_path, nvtx=events))
    ranges = trace.ranges
    names = [trace.range_names[name] for name in ranges.name]
    assert list(zip(names, ranges.thread, ranges.start, ranges.end, strict=True)) == [
        ("pushed", MAIN, 1, 9),
        ("registered", BACKWARD, 2, 3),
        ("registered", BACKWARD, 3, 4),
        ("one thread", MAIN, 4, 6),
        ("mark " * 2000, MAIN, 5, 5),
        ("never closed", MAIN, 7, 10),
    ]
    assert sorted(trace.range_names) == sorted(set(names))
    assert (set(ranges.process), len(trace.kernels)) == ({10}, 0)


@pytest.mark.parametrize(
    ("severity", "text", "is_gap"),
    [
        (2, "Number of incomplete CUPTI events dropped: 120.", True),
        (2, "Couldn't allocate CUPTI buffers 3 times.", True),
        (3, "CUPTI dropped 512 records.", True),
        (2, "Number of incomplete CUPTI events dropped: 0.", False),
        (2, "No CUDA events collected. Does the process use CUDA?", False),
        (2, "CUDA profiling might have not been started correctly.", False),
        (2, "Not all NVTX events might have been collected.", False),
        (2, "Some events (12) were lost. Try to decrease sampling rate.", False),
        (4, "CUPTI dropped 512 records.", False),
    ],
)
def test_only_lost_events_are_a_gap(tmp_path, severity, text, is_gap):
    gaps = read(export(tmp_path, diagnostics=[(severity, text)])).gaps
    assert [text.rstrip(".") in lack for lack, _ in gaps] == ([True] if is_gap else [])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"start,end\n", "not a SQLite file"),
        (lambda data: data[:40], "cut short"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:100] + b"\xa5" * (len(data) - 100), "damaged"),
        (lambda data: data[:-400_000] + bytes(400_000), "damaged"),
        (lambda data: data.replace(b"demangledName", b"demangledNome"), "column: demangledName"),
        (lambda data: data.replace(b"VERSION3.20.3", b"VERSION4.20.3"), "schema 4.20.3"),
    ],
)
def test_a_bad_file_is_named_with_the_cause_and_left_alone(tmp_path, spoil, cause):
    path = export_of("te_fp8_healthy", tmp_path)
    path.write_bytes(data := spoil(path.read_bytes()))
    with pytest.raises(InputError) as raised:
        read(path)
    assert cause in str(raised.value).removeprefix(f"{path}: ")
    assert str(raised.value).startswith(f"{path}: ")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], data)


def test_an_unrelated_database_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.sqlite")) as db:
        db.execute("CREATE TABLE recipes (name)")
    with pytest.raises(InputError, match="not an Nsight Systems export"):
        read(tmp_path / "other.sqlite")


def test_a_missing_file_is_not_created(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read(tmp_path / "missing.sqlite")
    assert not list(tmp_path.iterdir())
