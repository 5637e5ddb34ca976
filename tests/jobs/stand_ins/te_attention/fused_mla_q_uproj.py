"""Constructed: the shape of TE's fused query projection. numpy stands in for cuDNN's kernel."""

import torch


class FusedMLAQUpProjRopeQuant:
    @classmethod
    def run(cls, x, w, _cos, _sin):
        return torch.from_numpy(x.detach().numpy() @ w.numpy().T)


class FusedMLAQUpProjFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return FusedMLAQUpProjRopeQuant.run(x, w.detach(), None, None)

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w, gradient.t() @ x
