"""Constructed: Apex's extension, multiplying out of the dispatcher's sight as it does."""


def wgrad_gemm_accum_fp32(inputs, gradient, total):
    total += (gradient[:, :, None] * inputs[:, None, :]).sum(0)


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
