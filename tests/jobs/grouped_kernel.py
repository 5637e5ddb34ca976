"""Importing this gives the CPU a scaled grouped GEMM, which PyTorch has for GPUs only."""

import itertools

import torch


def grouped_mm(a, b, scale_a, scale_b, offs, *_, **__):
    parts = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    a, b = a.float(), b.float()
    if b.dim() == 3:
        results = [a[part] @ b[e] * scale_b[e] for e, part in enumerate(parts)]
        return (torch.cat(results) * scale_a[:, None]).bfloat16()
    results = torch.stack([a[:, part] @ b[part] for part in parts])
    return (results * scale_a.view(len(parts), -1, 1) * scale_b.view(len(parts), 1, -1)).bfloat16()


library = torch.library.Library("aten", "IMPL")
library.impl("_scaled_grouped_mm", grouped_mm, "CPU")
