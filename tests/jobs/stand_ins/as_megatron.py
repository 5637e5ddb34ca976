"""Constructed: a model with Megatron's structure, in the case that the argument names."""

import sys
import types

import fused_weight_gradient_mlp_cuda as apex
import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn

case, deferred = sys.argv[1], []
settings = {
    "mtp_fp4": {"fp4": "e2m1"},
    "mtp_new": {"fp4": "e2m1", "keep_mtp_in_bf16": False},
    "mtp_kept": {"fp4": "e2m1", "keep_mtp_in_bf16": True},
    "custom": {"fp4": "e2m1", "fp4_recipe": "custom"},
    "file_only": {"quant_recipe": object()},
}


class WithFusedWgrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        deferred.append((x, gradient, weight.main_grad))
        if not case.startswith("deferred"):
            apex.wgrad_gemm_accum_fp32(*deferred.pop())
        return gradient @ weight, None


class TiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = None

    def forward(self, x, weight):
        return WithFusedWgrad.apply(x, weight)


class MultiTokenPredictionLayer(nn.Sequential):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = TransformerConfig(**settings.get(case, {"fp8": "hybrid"}))
        self.embedding = nn.Embedding(320, 64)
        self.fc1, self.fc2 = nn.Linear(64, 64), nn.Linear(64, 64)
        self.mtp = MultiTokenPredictionLayer(nn.Linear(64, 64))
        self.output_layer, self.side = TiedHead(), nn.Linear(64, 320)

    def forward(self, tokens):
        x = self.mtp(self.fc2(self.fc1(self.embedding(tokens))))
        logits = self.output_layer(x, self.embedding.weight)
        return logits + self.side(x) if case == "deferred_past_its_like" else logits


model = Model()
for parameter in model.parameters():
    parameter.main_grad = torch.zeros_like(parameter)
if case == "file_only":
    recipe = types.SimpleNamespace(fp4_quantization_recipe=None, fp8_quantization_recipe="mxfp8")
    model.fc1.te_quant_params = types.SimpleNamespace(training_recipe=recipe)
if case == "mtp_kept":
    model.mtp.config = TransformerConfig(keep_mtp_in_bf16=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    model(torch.randint(320, (48,))).square().mean().backward()
    while deferred:
        apex.wgrad_gemm_accum_fp16(*deferred.pop())
    optimizer.step()
