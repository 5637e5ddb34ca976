"""What traces of large jobs bring: few ranks of many, and overlap. All are constructed."""

import pytest
from support import fp4audit
from traces import BF16, FP8, ConstructedKineto, calls, report, write

NCCL = "ncclDevKernel_AllGather_RING_LL"
MIXED = "bmm_Bfloat16_MxE2m1MxE4m3_Fp32_t128x16x256u2_s3_sm100f"


def of_rank(folder, rank, kernel=FP8):
    trace = ConstructedKineto(distributedInfo={"rank": rank, "world_size": 64})
    return trace.kernel(kernel).save(folder, f"rank{rank}.json")


def test_ranks_says_which_were_meant_and_the_verdict_states_its_scope(tmp_path):
    of_rank(tmp_path, 0)
    of_rank(tmp_path, 8)
    assert "--ranks" in report(tmp_path).gaps

    result = fp4audit("report", "--ranks", "0,8", tmp_path)

    assert result.code == 0
    assert "judged on ranks 0, 8 of 64 only" in result.text


def test_a_rank_that_was_meant_is_still_missed(tmp_path):
    result = report("--ranks", "0,8-9", of_rank(tmp_path, 0))

    assert (result.code, "2 ranks of 3 did not report: 8-9" in result.gaps) == (3, True)


def test_ranks_hides_no_fault_of_another_rank(tmp_path):
    assert report("--ranks", "0", of_rank(tmp_path, 0), of_rank(tmp_path, 1, BF16)).code == 1


@pytest.mark.parametrize("setting", ["ranks = [0]", "ranks = 0", 'ranks = "0"'])
def test_ranks_as_a_setting(tmp_path, setting):
    write(tmp_path / "fp4audit.toml", setting)

    assert report(of_rank(tmp_path, 0), cwd=tmp_path).code == 0


@pytest.mark.parametrize("ranks", ["", "3-1", "-1", "all", "0,,1"])
def test_a_bad_list_of_ranks(tmp_path, ranks):
    result = report(f"--ranks={ranks}", of_rank(tmp_path, 0))

    assert (result.code, "such as 0,8-15" in result.stderr) == (2, True)


def budget(folder, *kernels):
    trace = ConstructedKineto()
    for name, start, duration in kernels:
        trace.now = start
        trace.kernel(name, duration)
    direct = report("--save", folder / "saved.fp4audit", trace.save(folder)).json["step_budget_us"]
    assert report(folder / "saved.fp4audit").json["step_budget_us"] == direct
    return {role: time for role, time in direct.items() if time}


def test_only_exposed_communication_is_waiting(tmp_path):
    computing = [(FP8, 0, 60), ("softmax_kernel", 50, 30), (FP8, 120, 10)]

    found = budget(tmp_path, *computing, (NCCL, 10, 80), ("nvshmem_put", 70, 30))

    assert found == pytest.approx({"gemm": 63, "other": 27, "communication": 20, "idle": 20})


def test_communication_that_is_hidden_costs_nothing(tmp_path):
    assert budget(tmp_path, (FP8, 0, 100), (NCCL, 10, 80)) == pytest.approx({"gemm": 100})


@pytest.mark.parametrize(("expect", "code"), [("fp8", 0), ("mxfp8", 0), ("nvfp4", 1)])
def test_mxfp4_by_mxfp8_is_low_precision(tmp_path, expect, code):
    result = report("--expect", expect, of_rank(tmp_path, 0, MIXED), "--ranks", "0")

    assert (result.code, calls(result)) == (code, {"mxfp8": 1})


def test_mxfp4_by_mxfp8_in_an_operator_and_in_a_log(tmp_path):
    trace = ConstructedKineto()
    types = ["c10::Float8_e4m3fn", "c10::Float4_e2m1fn_x2", *["c10::Float8_e8m0fnu"] * 2]
    with trace.operator("aten::_scaled_mm", [[64, 32], [16, 128]], types):
        trace.kernel("acme_fused")
    log = (
        "[2026-01-01 00:00:00][cublasLt][1][Trace][cublasLtMatmul] "
        "Adesc=[type=R_4F_E2M1 rows=64 cols=32] Bdesc=[type=R_8F_E4M3 rows=64 cols=16] "
        "computeDesc=[transa=OP_T aScaleMode=VEC32_UE8M0 bScaleMode=VEC32_UE8M0]\n"
    )

    for path in (trace.save(tmp_path), write(tmp_path / "constructed.log", log)):
        assert calls(report(path)) == {"mxfp8": 1}


def test_batch_norm_is_no_possible_gemm(tmp_path):
    norm = "void cudnn::bn_bw_1C11_kernel_new<__half, float, float2, 512, true, 1>(float)"

    assert report(ConstructedKineto().kernel(FP8, 10).kernel(norm, 100).save(tmp_path)).code == 0
