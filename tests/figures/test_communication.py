"""What reports make of collectives: real runs of two NCCL ranks, and audits changed from them."""

import json
import lzma
import re
from collections import Counter
from importlib.resources import files

import jsonschema
import pytest
from output_support import MARKUP, in_every_format
from support import report_on, saved
from traces import FP8, ConstructedKineto, report
from traffic import EVERY_WAY, FOLDER, as_if_alone, audit_of, moved, replicas, run_of

from fp4audit import api
from fp4audit.attribution import from_trace
from fp4audit.attribution.step_timeline import TimelineBuilder
from fp4audit.audit.model import ON_HOST, Collective

WIDE, SLOW, HOST = "high-precision-communication", "slow-rank", "host-bound"
MIB = 2**20
GATHER = "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def findings(audit, folder, rule):
    return [each for each in api.report(saved(audit, folder)).findings if each.rule == rule]


def test_every_way_to_call_a_collective_is_counted_and_timed():
    result = report(run_of("every_way"))

    schema = json.loads((files("fp4audit.render") / "report.schema.json").read_text())
    jsonschema.validate(result.json, schema)
    assert moved(result) == moved(result, 1) == EVERY_WAY
    rows = [row for row in result.json["collectives"] if row["rank"] == 0]
    assert all(row["counted"] and row["exposed_us"] > 0 for row in rows)
    exposed = sum(row["exposed_us"] for row in rows)
    assert exposed == pytest.approx(result.json["step_budget_us"]["communication"], rel=1e-3)
    assert {name for row in rows for name in row["modules"]} == {"up", "down", "mixer"}


# The bytes are those of a counter that was written apart from the probe.
@pytest.mark.parametrize(
    ("name", "moves", "saves"),
    [
        ("tensor_parallel", {("all_gather", 8, "activations"): 25165824}, None),
        ("weights_gathered_low", {("all_gather", 8, "weights"): 25165824}, None),
        ("fsdp_torchao_gather", {("all_gather", 8, "weights"): 50331648}, None),
        (
            "weights_gathered_high",
            {
                ("all_gather", 16, "weights"): 83906560,
                ("reduce_scatter", 16, "gradients"): 83906560,
            },
            ("24.0 MiB", 8, "--fp8-param-gather"),
        ),
        (
            "fsdp_torchao",
            {("reduce_scatter", 32, "gradients"): 234881024},
            ("48.0 MiB", 6, "enable_fsdp_float8_all_gather=True"),
        ),
        # Only attention's weights have replicas, and they are gathered twice.
        ("expert_parallel", {}, ("16.0 MiB", 4, "--fp8-param-gather")),
    ],
)
def test_what_travels_and_what_could_be_saved(name, moves, saves):
    result = report(run_of(name))

    assert result.code == 0
    assert {key: moved(result)[key][1] for key in moves} == moves
    assert not [key for key in moved(result) if key[0] == "all_to_all" and "expert" not in key[2]]
    assert len(result.findings(WIDE)) == bool(saves)
    for finding in result.findings(WIDE):
        size, layers, flag = saves
        assert (finding["severity"], len(finding["modules"])) == ("note", layers)
        assert finding["cost"] == f"{size} a step could be saved"
        assert flag in finding["fix"]


@pytest.mark.parametrize(("share", "severity"), [(0.3, "warning"), (0.05, "note")])
def test_a_material_wait_is_a_warning(tmp_path, share, severity):
    audit = as_if_alone(audit_of("weights_gathered_high"))
    for step in audit.steps:
        step.duration_us = 100_000.0
    for row in audit.collectives:
        # Rank 1 also waits for its peer, which narrower weights would not mend.
        row.exposed_us = row.total_us = (share * 100_000 + row.rank * 50_000) * row.steps

    (finding,) = findings(audit, tmp_path, WIDE)

    assert finding.severity == severity
    assert f"about {share * 100 * 24 / 80:.1f} ms of its 100 ms (estimated)" in finding.cost


def row_wise(audit):
    audit.recipes[0].name = "rowwise"


def dgrad_in_bf16(audit):
    for gemm in audit.gemms:
        gemm.executed = "bf16" if gemm.pass_ == "dgrad" else gemm.executed


def in_mxfp8(audit):
    for gemm in audit.gemms:
        gemm.executed = gemm.dispatched = gemm.executed.replace("fp8", "mxfp8")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("fsdp_torchao", row_wise),
        ("fsdp_torchao", dgrad_in_bf16),
        ("weights_gathered_high", in_mxfp8),
    ],
)
def test_no_finding_where_nothing_better_is_offered(tmp_path, name, change):
    change(audit := audit_of(name))

    assert not findings(audit, tmp_path, WIDE)


def test_activations_that_are_gathered_before_their_cast(tmp_path):
    audit = audit_of("tensor_parallel")
    for row in audit.collectives:
        if row.bits == 8 and "linear_fc1" in row.module:
            row.bits, row.type, row.bytes = 16, "bfloat16", 2 * row.bytes

    (finding,) = findings(audit, tmp_path, WIDE)

    assert finding.message == "activations are gathered in 16 bits, but used as FP8"
    assert finding.where.modules == tuple(f"decoder.layers.{n}.mlp.linear_fc1" for n in range(2))
    assert finding.cost.startswith("8.0 MiB")


def timed(audit, computing, waiting, purpose="gradients", transport="c10d"):
    """Gives each rank a step of 100 ms, with these milliseconds of computing and of waiting."""
    as_if_alone(audit).collectives = []
    for step in audit.steps:
        step.duration_us = 100_000.0
    for rank, work, wait in zip(audit.ranks, computing, waiting, strict=True):
        rank.busy_us = 1000.0 * rank.steps * (work + wait * (transport != ON_HOST))
        row = Collective(rank.rank, "all_reduce", purpose, rank.steps, rank.steps, MIB, 16)
        row.transport, row.total_us = transport, 1000.0 * rank.steps * wait
        row.exposed_us = row.total_us
        audit.collectives.append(row)
    return audit


@pytest.mark.parametrize("transport", ["c10d", ON_HOST])
def test_a_slow_host_is_named_and_its_peers_are_not_blamed(tmp_path, transport):
    audit = replicas(audit_of("weights_gathered_high"), 4)

    result = report_on(timed(audit, [50] * 4, [48, 48, 5, 48], transport=transport), tmp_path)

    (slow,), (host,) = result.findings(SLOW), result.findings(HOST)
    assert (slow["message"], host["ranks"]) == ("3 ranks waited for rank 2", [2])
    assert "waits for its host" in slow["cause"]
    assert slow["cost"].startswith("43.0 ms")
    held = {each["key"]: each["fix"] for each in result.json["whole_step"]["held_back_by"]}
    assert transport != ON_HOST or held["communication"].startswith("look at rank 2's")


@pytest.mark.parametrize(
    ("tokens", "mhz", "cause"),
    [
        (1, 900, "its clock is 900 MHz to their 1800, held back by power$"),
        (1, 1780, "its peers' for 45.0 ms$"),
        (2, 1800, "2.00x its peers'"),
    ],
)
def test_a_slow_gpu_is_told_from_more_work(tmp_path, tokens, mhz, cause):
    audit = replicas(audit_of("weights_gathered_high"), 4)
    for gemm in audit.gemms:
        gemm.calls *= tokens if gemm.rank == 1 else 1
    for sample in audit.samples:
        sample.throttled, sample.phase = "power", "measured"
        sample.sm_mhz = mhz if sample.rank == 1 else 1800

    result = report_on(timed(audit, [45, 90, 45, 45], [50, 5, 50, 50]), tmp_path)

    (slow,) = result.findings(SLOW)
    assert (slow["ranks"], result.findings(HOST)) == ([1], [])
    assert re.search(cause, slow["cause"])


def test_ranks_that_differ_a_little_raise_no_alarm(tmp_path):
    audit = replicas(audit_of("weights_gathered_high"), 4)

    assert not findings(timed(audit, [55, 63, 55, 56], [40, 32, 40, 39]), tmp_path, SLOW)


@pytest.mark.parametrize(
    ("name", "waiting"), [("torch_pipeline", [60, 15]), ("weights_gathered_high", [0, 0])]
)
def test_ranks_that_cannot_be_compared_are_not_passed(tmp_path, name, waiting):
    result = report_on(timed(audit_of(name), [35, 80], waiting), tmp_path)

    assert "two ranks that run the same layers" in result.json["unjudged"][SLOW]


def test_a_small_saving_is_not_the_fix_for_a_long_wait(tmp_path):
    audit = as_if_alone(audit_of("weights_gathered_high"))
    for row in audit.collectives:
        row.exposed_us = 1.0 if row.purpose == "weights" else row.exposed_us

    result = report_on(audit, tmp_path)

    held = {each["key"]: each["fix"] for each in result.json["whole_step"]["held_back_by"]}
    assert [each["severity"] for each in result.findings(WIDE)] == ["note"]
    assert "--fp8-param-gather" not in held["communication"]


def test_a_bubble_is_neither_a_slow_host_nor_a_slow_rank(tmp_path):
    audit = timed(audit_of("torch_pipeline"), [35, 80], [60, 15], "pipeline")

    result, texts = in_every_format(saved(audit, tmp_path), tmp_path)

    assert not {SLOW, HOST} & {each["rule"] for each in json.loads(texts["json"])["findings"]}
    words = "take 60.0 ms (60%) on rank 0, and 15.0 ms (15%) on rank 1, which waits least"
    assert words in result.text
    assert words in texts["md"]


def test_a_shared_gpu_shows_bytes_and_no_times(tmp_path):
    result, texts = in_every_format(run_of("torch_pipeline"), tmp_path)

    assert "pipeline: 16.0 MiB, 16-bit send among 2 " in result.text
    assert not re.search("exposed|bubbles", result.text + texts["md"])


def test_names_in_collectives_stay_text(tmp_path):
    audit = audit_of("every_way")
    for row in audit.collectives:
        row.module = row.purpose = row.type = MARKUP

    _, texts = in_every_format(saved(audit, tmp_path), tmp_path)

    assert "<script>" not in texts["html"]
    assert "\x1b" not in texts["txt"] + texts["md"]


def test_a_profilers_trace_gives_the_probes_figures():
    result = report(FOLDER / "every_way.json.xz")

    # It mistypes a batch of mixed widths, and does not see into a CUDA graph.
    known = {k: v for k, v in EVERY_WAY.items() if k[0] != "all_gather" and k[1] != 64}
    assert moved(result) == known
    uncounted = {r["op"]: r["calls"] for r in result.json["collectives"] if not r["counted"]}
    assert uncounted == {"all_gather": 3, "all_reduce": 2}


def collective(trace, name, elements, group, inside=()):
    facts = {"Collective name": name, "dtype": "BFloat16", "Group size": 8}
    facts |= {"In msg nelems": elements // 8, "Out msg nelems": elements}
    facts["Process Group Description"] = group
    if inside:
        with trace.range(inside[0]):
            return collective(trace, name, elements, group, inside[1:])
    with trace.range("record_param_comms", category="cpu_op", **facts):
        return trace.kernel(GATHER, 100)


@pytest.mark.parametrize(
    ("inside", "is_counted"), [("step", False), ("_c10d_functional::all_gather_into_tensor", True)]
)
def test_a_batch_of_gathers_is_counted_only_if_it_is_one_tensor(inside, is_counted, tmp_path):
    trace = ConstructedKineto()
    with trace.range(inside, category="cpu_op"):
        collective(trace, "allgather_into_tensor_coalesced", 2**20, "default_pg")

    (row,) = report(trace.save(tmp_path)).json["collectives"]

    assert (row["counted"], row["bytes"] == 2**21) == (is_counted, is_counted)


def test_a_trace_tells_purposes_layers_and_hidden_time(tmp_path):
    trace = ConstructedKineto()
    for block in range(2):
        collective(trace, "_allgather_base", MIB, "mesh", [f"FSDP::all_gather (layers.{block})"])
    collective(trace, "_allgather_base", MIB, "TENSOR_MODEL_PARALLEL_GROUP")
    trace.kernel(FP8, 30)
    trace.events[-1]["ts"] -= 50  # beside the last gather

    rows = report(trace.save(tmp_path)).json["collectives"]

    keys = ("purpose", "modules", "bytes", "exposed_us", "hidden_us", "steps")
    assert [tuple(row[key] for key in keys) for row in rows] == [
        ("weights", ["layers.0", "layers.1"], 4 * MIB, 200, 0, 0),
        ("activations", [], 2 * MIB, 70, 30, 0),
    ]


@pytest.mark.parametrize(
    ("kernel", "transport"),
    [
        ("void userbuffers_fp16_sum_inplace_gpu_mc_rs_oop<8>(int, int)", "userbuffers"),
        ("void deep_ep::intranode::dispatch<8, 768, 8192>(int4*, float*)", "DeepEP"),
        ("void multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)", "symmetric memory"),
    ],
)
def test_a_transport_that_bypasses_c10d_is_timed_and_uncounted(tmp_path, kernel, transport):
    trace = collective(ConstructedKineto(), "_allgather_base", MIB, "mesh_tp")
    trace.kernel(kernel, 2000).kernel(FP8)

    result, texts = in_every_format(trace.save(tmp_path), tmp_path)

    counted, other = json.loads(texts["json"])["collectives"]
    assert (counted["exposed_us"], other["bytes"], other["counted"]) == (100, None, False)
    assert f"{transport}: bytes uncounted; 2.0 ms exposed" in result.text


@pytest.mark.parametrize("odd", [{"In msg nelems": "x", "Out msg nelems": None}, {"dtype": [1]}])
def test_a_collective_that_cannot_be_read_is_uncounted(tmp_path, odd):
    trace = collective(ConstructedKineto(), "_allgather_base", MIB, "mesh_tp")
    trace.events[-1]["args"] |= odd

    (row,) = api.report(trace.save(tmp_path)).audit.collectives

    assert (row.op, row.bytes, row.total_us) == ("all_gather", None, 100)


def test_a_timeline_keeps_the_share_of_kernels_shorter_than_a_slot(tmp_path):
    trace = ConstructedKineto()
    with trace.range("ProfilerStep#7"):
        for _ in range(2000):
            trace.kernel(FP8, 69).kernel("transformer_engine::cast_transpose_kernel", 9)
            trace.now += 20

    (line,) = api.report(trace.save(tmp_path)).audit.timelines

    assert (line.step, line.communication) == (7, "")
    assert line.duration_us == pytest.approx(200_000, rel=1e-3)
    assert Counter(line.compute) == pytest.approx({"E": 552, "q": 72, ".": 176}, abs=2)


def test_a_timeline_draws_a_gemms_further_kernels_in_its_precision(tmp_path, monkeypatch):
    trace = ConstructedKineto()
    with trace.range("ProfilerStep#1"):
        trace.kernel(FP8, 4000).kernel("void cublasLt::splitKreduce_kernel<32, 16>(int)", 4000)
    # A probed layer's row names only one of the kernels that its ragged shapes take.
    monkeypatch.setattr(
        from_trace,
        "TimelineBuilder",
        lambda *given: TimelineBuilder(*given[:3], gemms=[], purposes={}),
    )

    (line,) = api.report(trace.save(tmp_path)).audit.timelines

    assert set(line.compute) == {"E"}


def test_the_runs_are_scrubbed():
    for path in FOLDER.glob("*.xz"):
        contents = lzma.decompress(path.read_bytes())
        assert not re.search(rb"/(tmp|home|root|opt|usr|work)/|PATH|GPU-[0-9a-f]{8}", contents)
