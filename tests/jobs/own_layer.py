"""Hand-written FP8 layers on the CPU: own_layer.py [KIND]..., with one layer of each kind."""

import sys

import torch

WIDTH = 256
MASTERS = ("master", "warming_master", "unsynced_master")


def product(a, b, fault=None):
    scales = [x.abs().max().float() / (448 * 8 if fault == "clipped" else 448) for x in (a, b)]
    a, b = (
        (x / s).clamp(-448, 448).to(torch.float8_e4m3fn)
        for x, s in zip((a, b), scales, strict=True)
    )
    scales[0] = scales[0] * (2 if fault == "doubled" else 1)
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, *scales, out_dtype=torch.bfloat16)


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.save_for_backward(x, weight)
        ctx.kind = layer.kind
        x = torch.nn.functional.gelu(x) if layer.kind == "preactivated" else x
        weight = weight.T if layer.kind == "transposed" else weight
        y = product(x, layer.first if layer.kind == "stale" else weight, layer.kind)
        return y.tanh() * 3 if layer.kind == "activated" else y

    @staticmethod
    def backward(ctx, dy):
        (x, weight), kind = ctx.saved_tensors, ctx.kind
        if kind == "transposed":
            return product(dy, weight), product(dy.T, x.T).T, None
        dx = product(dy, weight.T)
        return dx, product(dy.T, x.T.roll(1, 1) if kind == "shifted" else x.T), None


class Linear(torch.nn.Linear):
    def __init__(self, kind):
        super().__init__(WIDTH, WIDTH, bias=kind == "biased", dtype=torch.bfloat16)
        self.kind, self.first = kind, self.weight.detach().clone()
        self.requires_grad_(kind != "frozen")

    def forward(self, x):
        weight = self.weight.T if self.kind == "transposed" else self.weight
        y = Function.apply(x.flatten(0, 1), weight, self).view_as(x)
        y = y + self.bias if self.kind == "biased" else y
        return y / 4 if self.kind == "multiplied" else y


class Model(torch.nn.ModuleDict):
    def forward(self, x):
        return x + sum(layer(x) for layer in self.values())


torch.manual_seed(0)
model = Model({kind: Linear(kind) for kind in sys.argv[1:]})
held = {kind: layer for kind, layer in model.items() if kind not in ("orphaned", *MASTERS)}
rates = {"resting": 0.0, "warming": 1e-12}
groups = [{"params": x.parameters(), "lr": rates.get(kind, 3e-3)} for kind, x in held.items()]
masters = {
    model[kind].weight: model[kind].weight.detach().float() for kind in MASTERS if kind in model
}
groups += [
    {"params": [master], "lr": 1e-12 if "warming_master" in model else 3e-3}
    for master in masters.values()
]
optimizer = torch.optim.AdamW(groups)
for step in range(12):
    x = torch.randn(2, 160, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    if "padded" in model:
        x.data[:, 40:] = 1e-7 * x.data[0, 0]
    if "faint" in model:
        x.data[:, 40:] *= 1e-7
    if "poisoned" in model and step >= 5:
        x.data.fill_(torch.nan)
    loss = (model(x).float() - x.detach().roll(1, 2)).square().mean()
    loss.backward()
    total = sum(p.grad.double().sum() for p in model.parameters() if p.requires_grad)
    print(f"state {loss.item().hex()} {total.item().hex()} {torch.get_rng_state().sum().item()}")
    for weight, master in masters.items():
        master.grad = weight.grad.float()
    optimizer.step()
    for weight, master in masters.items():
        if weight is not dict(model.named_parameters()).get("unsynced_master.weight"):
            weight.data.copy_(master)
    model.zero_grad()
