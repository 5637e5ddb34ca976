"""Constructed: plain torch in place of Apex's Wgrad and Mamba's scan, where those are missing."""

import sys
import types
from importlib.machinery import ModuleSpec

import torch
from lacking import is_missing
from torch.nn import functional


def install():
    """Before Megatron is imported, which looks for them only once."""
    if is_missing("fused_weight_gradient_mlp_cuda"):
        _provide(
            "fused_weight_gradient_mlp_cuda",
            wgrad_gemm_accum_fp32=_add_wgrad,
            wgrad_gemm_accum_fp16=_add_wgrad,
        )
    if is_missing("mamba_ssm"):
        for package in ("mamba_ssm", "mamba_ssm.ops", "mamba_ssm.ops.triton"):
            _provide(package, __path__=[])
        _provide("mamba_ssm.ops.triton.layernorm_gated", RMSNorm=_GroupedNorm)
        _provide(
            "mamba_ssm.ops.triton.ssd_combined",
            mamba_split_conv1d_scan_combined=_mix,
            mamba_chunk_scan_combined=None,  # for inference
        )


def _provide(name, **contents):
    """Without an import, at which the probe would hook a GEMM that it already sees in torch."""
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None))


def _add_wgrad(inputs, gradient, total):
    total += gradient.T @ inputs


class _GroupedNorm(torch.nn.Module):
    def __init__(self, width, eps, group_size, norm_before_gate, **placement):
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(width, **placement))

    def forward(self, x):
        groups = x.float().unflatten(-1, (-1, self.group_size))
        groups = groups * (groups.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return groups.flatten(-2).to(x.dtype) * self.weight


def _mix(projected, taps, bias, dt_bias, rates, D, headdim, ngroups, **_):
    """Mamba-2 on [batch, time, features]. It has no matrix product, as the real one shows none."""
    heads = len(rates)
    inner, channels = heads * headdim, len(taps)
    gate, signal, dt = projected.float().split([inner, channels, heads], -1)
    for lag, tap in enumerate(taps.float().flip(1).unbind(1)):
        bias = bias + tap * _delayed(signal, lag)
    x, write, read = functional.silu(bias).tensor_split([inner, (inner + channels) // 2], -1)

    # To [batch, time, group, head of the group, feature of the head, state].
    x = x.unflatten(-1, (ngroups, -1, headdim, 1))
    write, read = (each.unflatten(-1, (ngroups, 1, 1, -1)) for each in (write, read))
    dt = functional.softplus(dt + dt_bias).unflatten(-1, (ngroups, -1, 1, 1))
    rates, skip = (each.view(ngroups, -1, 1, 1) for each in (rates, D))
    state, decay = dt * x * write, (dt * rates).exp()
    # Each round doubles how far back a state reaches.
    for lag in (2**power for power in range((x.shape[1] - 1).bit_length())):
        state, decay = state + decay * _delayed(state, lag), decay * _delayed(decay, lag)
    y = (state * read).sum(-1, keepdim=True) + skip * x
    return (y.flatten(2) * functional.silu(gate)).to(projected.dtype)


def _delayed(x, lag):
    return torch.cat([torch.zeros_like(x[:, :lag]), x[:, : x.shape[1] - lag]], 1)
