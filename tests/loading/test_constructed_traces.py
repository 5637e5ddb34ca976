"""`report` on constructed traces and logs, for what no recording at hand shows."""

import json
import subprocess
import sys

import pytest
from support import fp4audit
from traces import AUTOGRAD, BF16, FP8, ConstructedKineto, calls, report, write

ENGINE = "autograd::engine::evaluate_function: MmBackward0"
E4M3, BFLOAT = "c10::Float8_e4m3fn", "c10::BFloat16"
SIGNATURE = '[[kernel]]\nfunction = "^acme_fused$"\nprecision = "bf16"\n'


def test_ranges_give_layer_and_pass(tmp_path):
    trace, expected = ConstructedKineto(), {}
    for inside, layer, pass_ in [
        (["step 3", "forward", "layers.0", "mlp"], "layers.0.mlp", "fprop"),
        (["model.layers.1", "model.layers.1.attn"], "model.layers.1.attn", "unknown"),
        (["ProfilerStep#2", "block2_fwd", "Linear forward"], "block2.Linear", "fprop"),
        (["backward", "fc1.wgrad"], "fc1", "wgrad"),
        (["backward", "fc2"], "fc2", "unknown"),
        (["backward", "fc3 forward"], "fc3", "recompute"),
        (["forward_backward", "fc4"], "fc4", "unknown"),
        (["FeedForward"], "FeedForward", "unknown"),
        (["layers.2.feed_forward"], "layers.2.feed_forward", "unknown"),
        (["megatron.core.transformer.mlp.forward.linear_fc1"], "linear_fc1", "fprop"),
        (["train_iteration_7", "cublasLtMatmul"], None, "unknown"),
    ]:
        trace.kernel(FP8, inside=inside)
        expected[layer, pass_] = 1
    assert calls(report(trace.save(tmp_path)), "module", "pass") == expected


def test_a_range_holds_only_its_own_thread(tmp_path):
    trace = ConstructedKineto()
    with trace.range("fc1.forward"):
        trace.kernel(FP8, thread=AUTOGRAD)
    assert calls(report(trace.save(tmp_path)), "module", "pass") == {(None, "unknown"): 1}


def test_a_forward_pass_on_the_autograd_thread_is_a_recomputation(tmp_path):
    trace = ConstructedKineto().kernel(FP8, inside=["Linear forward"])
    trace.kernel(FP8, inside=["Linear forward"], thread=AUTOGRAD)
    trace.kernel(FP8, inside=["_Linear_backward"], thread=AUTOGRAD)
    assert calls(report(trace.save(tmp_path)), "pass") == {"fprop": 1, "recompute": 1, "unknown": 1}


def test_te_calls_give_roles(tmp_path):
    trace = ConstructedKineto()
    trace.kernel("new_cast_gemm", 7, inside=["nvte_quantize_v2"])
    with trace.range("nvte_cublas_gemm_v2"):
        trace.kernel("new_helper").kernel(FP8)
    trace.kernel(BF16, inside=["nvte_fused_attn_fwd_v2"])
    trace.kernel("new_product", inside=["nvte_cublas_gemm_v2"])
    result = report(trace.save(tmp_path))
    assert (result.code, calls(result)) == (3, {"fp8": 1, "unknown": 1})
    assert result.json["gemms"][0]["quantize_us"] == 7


def test_padding_goes_to_the_next_gemm_and_its_removal_to_the_last(tmp_path):
    pad, unpad = (f"transformer_engine::multi_{verb}_kernel" for verb in ("padding", "unpadding"))
    trace = ConstructedKineto().kernel(unpad, 1).kernel(pad, 2).kernel(FP8).kernel(unpad, 4)
    trace.kernel(pad, 8).kernel(FP8.replace("TNT", "TNN")).kernel(unpad, 16, thread=AUTOGRAD)
    casts = {
        gemm["kernel"]: gemm["quantize_us"] for gemm in report(trace.save(tmp_path)).json["gemms"]
    }
    assert casts == {FP8: 6, FP8.replace("TNT", "TNN"): 8}


def test_operators_give_shapes_and_stand_in_for_a_silent_name(tmp_path):
    trace = ConstructedKineto()
    packed = "c10::Float4_e2m1fn_x2"
    with trace.operator("aten::_scaled_mm", [[64, 16], [16, 128]], [packed, packed, E4M3, E4M3]):
        trace.kernel("acme_fused")
    with trace.operator("aten::addmm", [[8], [2, 4], [4, 8]], [BFLOAT] * 3):
        trace.kernel(BF16, 500).kernel(BF16, 400)
    with trace.operator("aten::bmm", [[3, 2, 4], [3, 4, 8]], [BFLOAT] * 2):
        trace.kernel(BF16)
    result = report(trace.save(tmp_path))
    assert calls(result, "executed", "inferred", "m", "k", "n") == {
        ("nvfp4", True, 64, 32, 128): 1,
        ("bf16", False, 2, 4, 8): 1,
        ("bf16", False, 6, 4, 8): 1,
    }
    assert result.code == 0  # by time, BF16 would be most of the work


def test_operands_that_contradict_the_kernel_rule_out_a_pass(tmp_path):
    trace = ConstructedKineto()
    with trace.operator("aten::mm", [[8, 8], [8, 8]], [BFLOAT] * 2):
        trace.kernel(FP8)
    assert report(trace.save(tmp_path)).code == 3


@pytest.mark.parametrize(("has_closure", "code"), [(False, 0), (True, 1)])
def test_only_the_optimizers_own_matmuls_are_exempt(tmp_path, has_closure, code):
    trace = ConstructedKineto().kernel(FP8)
    with trace.range("Optimizer.step#Muon.step"):
        trace.kernel(BF16, 100)
        if has_closure:
            with trace.operator(ENGINE, thread=AUTOGRAD):
                trace.kernel(FP8, thread=AUTOGRAD)
    assert report(trace.save(tmp_path)).code == code


@pytest.mark.parametrize(("duration", "code"), [(5, 0), (100, 3)])
def test_unrecognised_kernels_show_their_time_and_may_be_gemms(tmp_path, duration, code):
    trace = ConstructedKineto().kernel(FP8, 100).kernel("acme_fused", duration)
    result = fp4audit("report", trace.save(tmp_path))
    assert result.code == code
    assert f"take {duration} us" in result.text and "acme_fused" in result.text


def test_a_users_signature_decides(tmp_path):
    config = write(tmp_path / "fp4audit.toml", SIGNATURE)
    trace = ConstructedKineto().kernel(FP8, 100).kernel("acme_fused", 100)
    assert report("--config", config, trace.save(tmp_path)).code == 1
    assert fp4audit("classify", "acme_fused", cwd=tmp_path).stdout == "bf16\n"
    assert fp4audit("classify", "acme_fused", FP8).stdout == "unknown\nfp8\n"


def rank_trace(folder, rank, kernel):
    trace = ConstructedKineto(distributedInfo={"rank": rank, "world_size": 3})
    return trace.kernel(kernel).save(folder, f"{9 - rank}.pt.trace.json")


def test_a_folder_of_ranks_is_one_job_and_needs_them_all(tmp_path):
    write(tmp_path / "config.json", '{"lr": 1}')
    rank_trace(tmp_path, 0, FP8)
    rank_trace(tmp_path, 2, FP8)
    assert report(tmp_path).code == 3
    rank_trace(tmp_path, 1, FP8)
    whole = report(tmp_path)
    assert whole.code == 0
    assert "config.json" in " ".join(whole.json["notes"])
    rank_trace(tmp_path, 2, BF16)
    assert report(tmp_path).findings("precision-fallback")[0]["ranks"] == [2]
    rank_trace(tmp_path, 2, "ncclDevKernel_AllReduce")
    assert report(tmp_path).code == 3


def test_a_trace_without_kernels_says_how_to_capture(tmp_path):
    result = report(ConstructedKineto().save(tmp_path))
    assert result.code == 3
    assert "ProfilerActivity.CUDA" in result.gaps


@pytest.mark.parametrize("indent", [None, 2])
def test_streaming_is_not_misled_by_what_strings_and_arguments_hold(tmp_path, indent):
    trace = ConstructedKineto(deviceProperties=[{"id": 0, "name": "GPU"}, {"id": 1}] * 2000)
    for index in range(3000):
        with trace.range("layer", note='}, {"\\' * (index % 40), nested=[{}, {}] * (index % 7)):
            trace.kernel(FP8)
    text = json.dumps(json.loads(trace.text()), indent=indent).replace("}, {\\", "}, {\t\\")
    assert calls(report(write(tmp_path / "long.json", text)), "module") == {"layer": 3000}


def matmul(type_, scales="", batch=""):
    a = f"Adesc=[type={type_} rows=64 cols=32 ld=64{batch}]"
    b = f"Bdesc=[type={type_} rows=64 cols=16 ld=64{batch}]"
    modes = f" aScaleMode={scales} bScaleMode={scales}" if scales else ""
    compute = f"computeDesc=[computeType=COMPUTE_32F transa=OP_T{modes}]"
    return f"[2026-01-01 00:00:00][cublasLt][1][Trace][cublasLtMatmul] {a} {b} {compute}\n"


def test_a_log_tells_formats_by_their_scales(tmp_path):
    lines = [
        matmul("R_4F_E2M1", "VEC16_UE4M3"),
        matmul("R_8F_E4M3", "VEC32_UE8M0"),
        matmul("R_8F_E4M3", "VEC128_32F"),
        matmul("R_16BF", batch=" batchCount=4"),
    ]
    result = report(write(tmp_path / "constructed.log", "".join(lines)))
    assert set(calls(result, "executed", "m", "k", "n")) == {
        ("nvfp4", 16, 64, 32),
        ("mxfp8", 16, 64, 32),
        ("fp8", 16, 64, 32),
        ("bf16", 64, 64, 32),
    }


@pytest.mark.parametrize(
    ("type_", "scales", "read"),
    [
        ("R_4F_E2M1", "VEC16_UE5M3", ("nvfp4", None)),
        ("R_8F_E4M3", "VEC128_MN_K4_UE8M0", ("fp8", "block")),
        ("R_4F_E2M1", "VEC128_MN_K4_UE8M0", ("unknown", "block")),
    ],
)
def test_a_log_of_a_newer_cublaslt(tmp_path, type_, scales, read):
    result = report(write(tmp_path / "constructed.log", matmul(type_, scales)))
    assert set(calls(result, "executed", "scaling")) == {read}


def test_a_garbled_log_line_rules_out_a_pass(tmp_path):
    text = matmul("R_16BF")[:90] + matmul("R_8F_E4M3")
    result = report(write(tmp_path / "constructed.log", text))
    assert (result.code, calls(result)) == (3, {"fp8": 1})


def test_a_slow_read_shows_progress_on_standard_error():
    command = [sys.executable, "-m", "fp4audit", "report", "--format", "json", "/dev/stdin"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stderr.readline().startswith("fp4audit: reading stdin")
        output, _ = process.communicate(ConstructedKineto().kernel(FP8).text())
    assert json.loads(output)["verdict"] == "pass"


def test_emit_nvtx_ranges_give_shapes(tmp_path):
    name = "aten::mm, seq = 7, op_id = 9, sizes = [[2, 3], [3, 4]], input_op_ids = [(0,0), (1,0)]"
    trace = ConstructedKineto().kernel(FP8, inside=["fc1, op_id = 8", name])
    assert calls(report(trace.save(tmp_path)), "module", "m", "k", "n") == {("fc1", 2, 3, 4): 1}


def test_gemms_inside_te_attention_are_unfused_attention(tmp_path):
    trace = ConstructedKineto().kernel(FP8).kernel(BF16, inside=["DotProductAttention forward"])
    result = report(trace.save(tmp_path))
    assert result.code == 0
    assert len(result.findings("attention-fallback")) == 1
