"""Changes to real recordings that several tests make."""

from support import recording

from fp4audit.audit.model import Request
from fp4audit.kernels.classifier import Classifier

QKV = "layers.2.self_attention.layernorm_qkv"
BLACKWELL_KERNELS = {
    "nvfp4": "nvjet_sm100_ootst_128x128_256x7_2x2_2cta_h_bx_Avec16UE4M3_Bvec16UE4M3_TNT",
    "mxfp8": "nvjet_sm107_qqtst_256x256_128x6_2x4f_2cta_x2_Breuse_h_bz_Avec32UE8M0_Bvec32UE8M0_TNT",
    "fp8": "nvjet_sm100_qqtst_128x256_128x6_2x1_2cta_v_bz_TNT",
    "bf16": "nvjet_sm100_tst_128x256_64x6_2x1_2cta_v_bz_TNT",
}


def row(audit, module, pass_):
    return next(g for g in audit.gemms if (g.module, g.pass_) == (module, pass_))


def on_blackwell(precision, **exceptions):
    """A healthy recording as it would read on Blackwell, with some layers in other precisions."""
    audit = recording("clean_current")
    audit.run.constructed = "an H200 recording with Blackwell's kernel names"
    audit.requests = [Request(precision, "recipe", "the recipe")]
    audit.log_lines = []
    for gemm in audit.gemms:
        gemm.dispatched = exceptions.get(
            gemm.module, "bf16" if gemm.module == "lm_head" else precision
        )
        gemm.kernel = BLACKWELL_KERNELS[gemm.dispatched]
        gemm.executed = Classifier().classify(gemm.kernel).precision
    return audit


def lose_kernel(audit):
    row(audit, QKV, "wgrad").executed = "unknown"


def lose_rank(audit):
    audit.run.world_size = 2
