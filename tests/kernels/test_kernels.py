import csv
import gzip
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from fp4audit.errors import InputError
from fp4audit.kernels.classifier import ROLES, Classifier, KernelClass
from fp4audit.kernels.names import function_name

SHARED = ROOT.parent / "shared/traces"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public traces are not at hand")
seeded = settings(derandomize=True, deadline=None, max_examples=300)
classify = Classifier().classify


def verdict(name):
    kernel = classify(name)
    if "unrecognised" in kernel.tags:
        return "unknown"
    if kernel.mixes_narrow_formats:
        return "mixed"
    return kernel.precision if kernel.is_gemm else "not-gemm"


def examples(table):
    """Rows of `expected | name`."""
    return [tuple(map(str.strip, line.split("|"))) for line in table.strip().splitlines()]


def cutlass(mainloop, a, b, epilogue="cutlass::half_t"):
    return (
        "void cutlass::device_kernel<cutlass::gemm::kernel::GemmUniversal<cute::tuple<int, int>,"
        f" cutlass::gemm::collective::CollectiveMma<cutlass::gemm::Mainloop{mainloop}<4>, {a},"
        f" cute::tuple<long>, {b}, cute::tuple<long>, cute::TiledMMA<cute::MMA_Atom<Op>>>,"
        f" cutlass::epilogue::collective::CollectiveEpilogue<{epilogue}>>>(T1::Params)"
    )


GEMMS = """
fp8 block    | nvjet_qqsss_128x128_128x6_4x1_v_bz_coopA_algo2_Ablk128_Bvec128_TNN
fp8 block    | nvjet_sm100_qqtst_128x256_128x6_2x1_v_bz_Avec128MnK4UE8M0_Bvec128MnK4UE8M0_TNT
fp8 row-wise | nvjet_sm90_qqtst_128x128_128x6_1x2_h_bz_ovscale_TNT
fp8          | nvjet_sm100_qqtsq_128x256_128x6_2x1_v_bz_Dvec32UE8M0_TNT
fp8          | nvjet_sm90_qrtst_128x1
unknown      | nvjet_sm100_qqtst_128x256_128x6
unknown      | nvjet_sm100_oousiu_128x256_128x6_2x1_v_bz_TNT
unknown      | nvjet_sm100_ootst_128x128_256x5_4x1_v_bx_Avec16UE5M3_Bvec16UE5M3_TNT
nvfp4        | nvjet_sm120_ootst_mma_128x128x128_4_64x32x128_tmaAB_bz_vec16_ue4m3_TNNN
mixed        | nvjet_sm100_bttst_128x128_64x6_2x1_v_bz_TNT
int8         | nvjet_sm100_bii_128x128_128x6_2x1_v_bz_TNT
tf32         | nvjet_sm100_sss_tf32_128x128_32x6_2x1_v_bz_TNT
fp32         | nvjet_sm100_sss_128x128_32x6_2x1_v_bz_TNT
fp8          | sm90_xmma_gemm_e4m3e5m2bf16_e4m3e5m2f32_f32_tn_n_tilesize128x128x128
tf32         | sm80_xmma_gemm_f32f32_tf32f32_f32_nt_n_tilesize128x128x16_stage4
fp32         | sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize64x64x8_stage3_ffma
fp16         | sm80_xmma_gemm_f16f16_f16f16_f16_tn_n_tilesize96x64x32
int8         | sm80_xmma_gemm_i8i32_i8i32_i32_tn_n_tilesize128x128x64
nvfp4        | cutlass3x_sm103_bstensorop_s256x256x96gemm_block_scaled_ue4m3xf4_ue4m3xf4_f32_bf16
mxfp4        | cutlass3x_sm100_bstensorop_gemm_ue8m0xe2m1_ue8m0xe2m1_f32_void_bf16_128x128x256
mxfp8        | cutlass3x_sm100_bstensorop_s128x128x32gemm_block_scaled_ue8m0xf8_ue8m0xf8_f32_f16
bf16         | cutlass3x_sm100_tensorop_s256x256x16gemm_bf16_bf16_f32_void_e4m3_256x256x64
fp32         | cutlass3x_sm100_tensorop_s128x64x16_9xbf16gemm_f32_f32_f32_f32_f32_128x64x32
tf32         | cutlass3x_sm90_tensorop_s64x64x8gemm_f32_f32_f32_f32_f32_128x64x32
tf32         | void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_64x64_16x6_tn_align4>(T1::Params)
fp16         | _ZN7cutlass7Kernel2I59cutlass_80_tensorop_f16_s16816gemm_relu_f16_64x64_tn_align8EEv
int8         | cutlass_80_tensorop_i16832gemm_s8_128x64_128x3_tn_align16
unknown      | cutlass_80_tensorop_d884gemm_64x32_16x4_nn_align1
bf16         | ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_tn
fp16         | ampere_fp16_sgemm_fp16_128x32_tn
fp16         | sm80_xmma_gemm_f16f16_f32f32_f32_nn_n_tilesize32x32x8
fp16         | turing_h1688gemm_128x128_ldg8_nn
fp32         | ampere_sgemm_32x32_sliced1x4_tn
fp32         | void sgemm_largek_lds64<true, false, 5, 5, 4, 4, 4, 34>(float*, float const*)
fp32         | void gemv2T_kernel_val<int, int, float, float, float, float, 128, 16>(T11)
fp32         | void gemmSN_TN_kernel<float, 128, cublasGemvTensorStridedBatched<const float>>(T9)
bf16         | gemmk1_kernel<int, float, cublasGemvTensorStridedBatched<__nv_bfloat16 const> >()
fp8 block    | void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 7168u, 2048u>(float*)
fp8 block    | deep_gemm::sm100_fp8_fp4_gemm_1d1d_impl<cutlass::float_e4m3_t, cutlass::float_e4m3_t>
unknown      | sm100_fp8_fp4_gemm_1d1d_impl
nvfp4        | bmm_E4m3_E2m1E2m1_Fp32_t128x8x512_s5_sm100f
mxfp8        | gemm_Bfloat16_MxE4m3MxE4m3_Fp32_t128x8x128_s5_sm100f
fp8 block    | bmm_Bfloat16_E4m3E4m3_Fp32_t128x8x128_s8_dsFp8_sm100f
mixed        | _matmul_ogs_NNT_bf16xbf16xmxfp4_128x256x128x1
mixed        | void marlin::Marlin<__nv_bfloat16, 256, 1, 8, 8>(int4 const*)
fp8 block    | _w8a8_block_fp8_matmul
unknown      | fp8_gemm_bf16_output
unknown      | fp4_gemm_kernel
unknown      | gemm_swiglu_nvfp4_kernel
nvfp4        | nvfp4_gemm_swiglu_kernel
fp8 block    | triton_fp8_gemm_1x128_128x128_kernel
fp8          | deepgemm_fp8_kernel
unknown      | quant_deep_gemm_matmul
bf16         | void deep_gemm::sm100_bf16_mega_moe_impl<8192u, 7168u>(void*)
unknown      | triton_tem_fused__scaled_mm_3
unknown      | triton_tem_fused__flash_attn_backward_mm_5
"""

OTHERS = """
gemm any-format               | kernel_cutlass_gemm_proj_rope_mxfp8_kernel_tensorptrbf16gmem_0
gemm any-format               | kernel_cutlass_kernel_BlockScaledMoEGroupedGemmQuantKernel_object_0
gemm epilogue                 | void cublasLt::splitKreduce_kernel<32, 16, int, float>(float*)
gemm epilogue                 | transformer_engine::setup_grouped_gemm_kernel(void**)
quantization                  | _ZN18transformer_engine6detail23row_col_rht_gemm_deviceIiiEEv
quantization                  | triton_poi_fused__scaled_mm__to_copy_0
quantization                  | triton_red_fused_abs_max_1
quantization                  | to_mxfp8_dim1_kernel
quantization                  | triton_scale_swizzle
quantization                  | transformer_engine::block_scaled_1d_cast_transpose_kernel<true>()
quantization                  | void te::quantize_mxfp8_kernel<(bool)0, (bool)0, (bool)0, E>()
quantization                  | void transformer_engine::unary_kernel<16, &detail::identity>()
quantization generic-cast     | void transformer_engine::cast_transpose_general_kernel<8, 4>()
quantization generic-cast     | quantize_transpose_nvfp4::block_scaled_1d_cast_transpose_kernel
quantization unfused-hadamard | void transformer_engine::<unnamed>::HadamardTransformKernel<16>()
quantization dequantize       | dequantize_fp4_kernel
quantization step-level       | amax_and_scale_update_impl::(anonymous namespace)::kernel_bulk(int)
quantization step-level       | fp8_block_scaling_partial_cast_kernel
other maybe-fused             | void te::quantize_mxfp8_kernel<true, false, false, E>()
other maybe-fused             | void transformer_engine::unary_kernel<16, &gelu, __nv_fp8_e4m3>()
other maybe-fused             | ln_fwd_tuned_kernel
other                         | void transformer_engine::unary_kernel<16, &gelu, __nv_bfloat16>()
other                         | sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc
other                         | cutlass_tensorop_f16_s16816dgrad_optimized_f16_128x128_32x3_nhwc
other                         | void implicit_convolve_sgemm<float, float, 128, 5, 5>(int)
other                         | triton_tem_fused_convolution_2
other                         | triton_per_fused_add_mm_mul_39
other                         | void at::native::elementwise_kernel<128, gemm_helper>(int)
other                         | gemma_rmsnorm_kernel
other                         | void cudnn::bn_bw_1C11_kernel_new<float, float, float2, 128>(float)
other                         | cutlass__5x_cudnn::Kernel<cutlass__5x_cudnn::conv::kernel::I<1>>()
other                         | cutlass__5x_cudnn::Kernel<cutlass__5x_cudnn::reduction::kernel::R>()
attention                     | cudnn::fusion::qkv_tma_setup(unsigned int)
other                         | void xmma__5x_cudnn::init_device_workspace_kernel<P>(T1, bool)
other                         | void <unnamed>::indexing_backward_kernel<float, (int)4>(long *)
other                         | bn_fw_tr_1C11_kernel_NCHW
other                         | void cudnn::ops::pooling_fw_4d_kernel<float, float>(int)
quantization                  | void cuda::per_channel_cast_and_transpose<256, 128>(void const*)
other                         | _bmm_chunk_fwd_kernel
other                         | _chunk_state_bwd_dx_kernel
other                         | chunk_gated_delta_rule_fwd_kernel_h_blockdim64
gemm                          | chunk_gemm_kernel
gemm                          | mamba2_in_proj_gemm
other unrecognised            | chunk_linear_kernel
gemm                          | _fused_up_proj_swiglu_kernel
other unrecognised            | XXT_kernel
other unrecognised            | fused_moe_nvfp4_kernel
other unrecognised            | fp8_blockscale_experts
other unrecognised            | linear_relu_square_kernel
other unrecognised            | fused_mlp_swiglu_quant
other unrecognised            | unquantized_experts
other unrecognised            | proper_quantum_gluon_prefill_stop_kernel
quantization                  | triton_fp8_blockwise_act_quant_k_grouped_deepgemm_kernel
quantization                  | _silu_mul_fp8_quant_deep_gemm
quantization                  | _hadamard_quantize_row_col_kernel
quantization                  | prequantize_kernel
quantization                  | _triton_fp8_per_group_rowwise_scales_kernel
quantization                  | _to_fp8_row_major
communication                 | _mxfp8_all_to_all_v_kernel
optimizer                     | fusedadamw_kernel
gemm epilogue                 | kernel_cutlass_helper_kernel_cudnnGroupedGemmBf16Kernel_object_at__0
attention                     | cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7
attention fp8                 | cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_fp8_knob_7
attention                     | triton_tem_fused_flex_attention_0
attention unfused-softmax     | void scaled_upper_triang_masked_softmax_warp_forward<float, 11>()
communication                 | ncclDevKernel_AllReduce_Sum_f8e4m3_RING_LL(ncclDevComm*)
optimizer                     | void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>()
"""


@pytest.mark.parametrize(("expected", "name"), examples(GEMMS))
def test_gemms(expected, name):
    named = classify(name)

    assert replace(named, tags=named.tags - {"any-format"}) == KernelClass(
        "gemm", *expected.split()
    )


@pytest.mark.parametrize(("expected", "name"), examples(OTHERS))
def test_roles_and_tags(expected, name):
    role, *tags = expected.split()
    assert (classify(name).role, classify(name).tags) == (role, set(tags))


@pytest.mark.parametrize(
    ("mainloop", "a", "b", "expected"),
    [
        ("Sm100BlockScaled", "tuple<float_e2m1_t, float_ue4m3_t>", "S1_", ("nvfp4",)),
        ("Sm100BlockScaled", "tuple<float_e2m1_t, float_ue8m0_t>", "S1_", ("mxfp4",)),
        ("Sm120BlockScaled", "tuple<float_e4m3_t, float_ue8m0_t>", "S1_", ("mxfp8",)),
        ("Sm90BlockScalingFP8", "float_e4m3_t", "float_e4m3_t", ("fp8", "block")),
        ("Sm90FP8", "float_e5m2_t", "float_e4m3_t", ("fp8",)),
        ("Sm90", "bfloat16_t", "bfloat16_t", ("bf16",)),
        ("Sm90", "signed char", "signed char", ("int8",)),
    ],
)
def test_cutlass_templates_are_read_by_their_main_loop(mainloop, a, b, expected):
    name = cutlass(mainloop, a, b)
    assert classify(name) == KernelClass("gemm", *expected)
    for length in range(name.index("<cute"), len(name)):
        assert verdict(name[:length]) in (expected[0], "unknown")


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("cutlass3x_sm100_bstensorop_gemm_ue8m0xe4m3_ue8m0xe2m1_f32_void_bf16_128x128", "mxfp8"),
        ("bmm_Bfloat16_MxE2m1MxE4m3_Fp32_t128x16x256u2_s3_sm100f", "mxfp8"),
        ("nvjet_sm100_oqtst_128x128_128x6_2x1_v_bz_Avec32UE8M0_Bvec32UE8M0_TNT", "mxfp8"),
        (cutlass("BlockScaled", "tuple<float_e4m3_t, float_ue8m0_t>", "float_e2m1_t"), "mxfp8"),
        ("sm100_fp8_fp4_gemm_1d1d_impl<cutlass::float_e4m3_t, cutlass::float_e2m1_t>", "fp8"),
        ("void deep_gemm::sm100_fp8_fp4_mega_moe_impl<8192u, 7168u>(void*)", "mxfp8"),
    ],
)
def test_two_narrow_formats_count_as_the_wider(name, precision):
    assert (classify(name).precision, verdict(name)) == (precision, "mixed")


@pytest.mark.parametrize(
    ("blocks", "element", "expected"),
    [
        ("128u, 128u", "e4m3", ("fp8", "block")),
        ("128u, 32u", "e4m3", ("fp8", "block")),
        ("32u, 32u", "e4m3", ("mxfp8",)),
        ("(unsigned int)32, (unsigned int)32", "e4m3", ("mxfp8",)),
        ("32u, 32u", "e2m1", ("mxfp4",)),
    ],
)
def test_deepgemm_serves_several_formats_under_one_function(blocks, element, expected):
    major, operand = "(cute::UMMA::Major)0", f"cutlass::float_{element}_t"
    arguments = f"{major}, {major}, {blocks}, 32u, 32u, 7168u, {operand}, {operand}, float"
    name = f"void deep_gemm::sm100_fp8_fp4_gemm_1d1d_impl<{arguments}>(int*)"
    assert classify(name) == KernelClass("gemm", *expected)


def test_the_kernels_that_libraries_define_are_never_misread():
    with (ROOT / "tests/data/kernels/defined.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    gemms = {row["name"] for row in rows if row["precision"] != "not-gemm"}
    unrecognised = {row["library"] for row in rows if "unrecognised" in classify(row["name"]).tags}

    assert {row["name"] for row in rows if classify(row["name"]).is_gemm} == gemms
    assert [row for row in rows if verdict(row["name"]) not in (row["precision"], "unknown")] == []
    assert unrecognised <= {"cuDNN"}


@pytest.mark.parametrize("dots", ["...", "…"])
@pytest.mark.parametrize(
    "start",
    [
        "void cutlass::device_kernel<at::cuda::detail::enable",
        "void cutlass::Kernel2<cutlass_80_tensorop_bf16_s1681",
        "_ZN7cutlass13device_kernelIN2at4cuda6detail25enable_",
        "expert_parallel_persistent_fp8_gemm_with_weights_in_",
        "void acme::training::kernels::persistent::stream_k::",
    ],
)
def test_a_name_that_is_cut_too_short_is_a_gemm_of_unknown_precision(start, dots):
    assert classify(start + dots) == KernelClass("gemm", "unknown")


def test_row_wise_scaling_shows_in_a_cutlass_epilogue():
    name = cutlass("Sm100", "float_e4m3_t", "float_e4m3_t", "Sm90RowBroadcast, Sm90ColBroadcast")
    assert classify(name) == KernelClass("gemm", "fp8", "row-wise")


@st.composite
def nvjet_names(draw):
    code, scale, precision = draw(
        st.sampled_from(
            [
                ("tst", "", "bf16"),
                ("tss", "", "bf16"),
                ("hsh", "", "fp16"),
                ("qqtst", "", "fp8"),
                ("rqsss", "_ovscale", "fp8"),
                ("qrtst", "_Avec128_Bblk128", "fp8"),
                ("qrhsh", "_Avec32UE8M0_Bvec32UE8M0", "mxfp8"),
                ("ootst", "_Avec16UE4M3_Bvec16UE4M3", "nvfp4"),
                ("ootso", "_Avec16UE4M3_Bvec16UE4M3_Dvec32UE8M0", "nvfp4"),
            ]
        )
    )
    arch = draw(st.sampled_from(["", "sm100_", "sm103_", "sm130_"]))
    tile = "{}x{}_{}x{}".format(*draw(st.tuples(*[st.integers(1, 512)] * 4)))
    flags = "".join(draw(st.lists(st.sampled_from(["_2cta", "_bias", "_splitK", "_coopA", "_x2"]))))
    layout = draw(st.text("TN", min_size=3, max_size=3))
    return f"nvjet_{arch}{code}_{tile}_2x1_h_bz{flags}{scale}_{layout}", precision


@seeded
@given(nvjet_names(), st.integers(len("nvjet"), 90), st.sampled_from(["", "...", "…"]))
def test_an_nvjet_name_is_decided_whole_and_never_wrong_when_cut(example, length, ellipsis):
    name, precision = example
    assert verdict(name) == precision
    assert verdict(name[:length] + ellipsis) in (precision, "unknown")


@seeded
@given(st.lists(st.text("abc012_", max_size=14).map("k{}".format), min_size=1), st.booleans())
def test_mangled_and_demangled_names_give_one_function(parts, wrapped):
    function = "::".join(parts)
    mangled = "N" + "".join(f"{len(part)}{part}" for part in parts) + "ILi4EEE"
    demangled = f"{function}<(int)4>"
    if wrapped:
        mangled = f"N7cutlass13device_kernelI{mangled}EE"
        demangled = f"cutlass::device_kernel<{demangled}>"
    assert function_name(f"_Z{mangled}vPf") == function
    assert function_name(f"void {demangled}(float *)") == function


FRAGMENTS = ["_Z", "N", "I", "9", "<", "(", "::", "_", "void ", "nvjet_", "gemm", "CollectiveMma"]


@seeded
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5)).map("".join))
def test_any_text_gets_a_role_and_only_a_gemm_a_precision(name):
    kernel = classify(name)
    assert kernel.role in ROLES
    assert (kernel.precision is not None) == (kernel.role == "gemm")


def labelled_names():
    with (SHARED / "kernel_names.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


@needs_shared
def test_public_names_are_never_wrong_and_mostly_decided():
    rows = labelled_names()
    assert [row for row in rows if verdict(row["name"]) not in (row["precision"], "unknown")] == []
    decided = [verdict(row["name"]) != "unknown" for row in rows if row["truncated"] == "no"]
    assert sum(decided) >= 0.95 * len(decided)


@needs_shared
def test_cutting_a_public_name_never_gives_another_precision():
    wrong = [
        row["name"][:length]
        for row in labelled_names()
        for length in range(10, min(len(row["name"]), 500), 3)
        if verdict(row["name"][:length]) not in (row["precision"], "unknown", "not-gemm")
    ]
    assert wrong == []


@needs_shared
@pytest.mark.parametrize("width", [52, 99])
def test_a_table_never_hides_a_public_gemm_nor_changes_its_precision(width):
    gemms = [r for r in labelled_names() if len(r["name"]) > width and r["precision"] != "not-gemm"]
    cut = {row["name"][:width] + "...": row["precision"] for row in gemms}
    assert [
        n for n in cut if not classify(n).is_gemm or verdict(n) not in (cut[n], "unknown")
    ] == []


@needs_shared
@pytest.mark.parametrize(
    ("file", "precision", "count"),
    [("public_gb10_nvfp4", "nvfp4", 3040), ("public_h100_fp8_training", "fp8", 12)],
)
def test_public_traces(file, precision, count):
    events = json.loads(gzip.decompress((SHARED / f"{file}.json.gz").read_bytes()))["traceEvents"]
    verdicts = Counter(verdict(event["name"]) for event in events if event.get("cat") == "kernel")
    assert verdicts[precision] == count


def test_a_users_signature_comes_first():
    classifier = Classifier(
        [
            {"match": "^nvjet_tst", "role": "optimizer"},
            {"function": "^ours$", "precision": "fp8", "scaling": "block"},
            {"function": r"^ours_(\w+)_(\w+)", "vocabulary": "tokens"},
        ]
    )
    assert classifier.classify("nvjet_tst_64x8") == KernelClass("optimizer")
    assert classifier.classify("void ours<4>(int)") == KernelClass("gemm", "fp8", "block")
    assert classifier.classify("ours_e4m3_e5m2") == KernelClass("gemm", "fp8")
    assert classify("nvjet_tst_64x8").precision == "bf16"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("mine", "expected a table"),
        ({"role": "gemm"}, "needs a pattern"),
        ({"match": "x"}, "needs a `role` or a `precision`"),
        ({"match": "(", "role": "gemm"}, "`match` is not a regular expression"),
        ({"match": 4, "role": "gemm"}, "`match` must be a string"),
        ({"match": "x", "rol": "gemm"}, "unknown key 'rol'"),
        ({"match": "x", "role": ["gemm"]}, "unknown role"),
        ({"match": "x", "precision": "fp7"}, "unknown precision 'fp7'"),
        ({"match": "x", "scaling": "tile"}, "unknown scaling 'tile'"),
        ({"match": "x", "role": "other", "precision": "fp8"}, "only for role gemm"),
        ({"match": "x", "role": "other", "tags": "fp8"}, "must be a list"),
        ({"match": "x", "role": "other", "tags": ["fp8"]}, "only for role attention"),
        ({"match": "x", "vocabulary": "tokens"}, "needs a group"),
        ({"match": "(x)", "vocabulary": "latin"}, "unknown vocabulary 'latin'"),
        ({"match": "(x)", "vocabulary": "tokens", "precision": "fp8"}, "not both"),
    ],
)
def test_a_bad_signature_is_refused_with_its_number_and_cause(row, cause):
    with pytest.raises(InputError, match=f"^kernel signature 2: .*{cause}"):
        Classifier([{"match": "fine", "role": "other"}, row])


def test_classifying_does_not_import_numpy():
    code = "import sys, fp4audit.kernels.classifier; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
