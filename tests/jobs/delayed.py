"""Turns on delayed scaling: delayed.py STEPS FIRST_DELAYED_STEP [WORD]...

It saves after step 20, and goes on from there if it finds that. Its gradients are so small that a
scale of 1 flushes them. With `te` the layers are Transformer Engine's. Otherwise they are an
imitation for the CPU, which the probe is told to take for delayed scaling.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import torch

STEPS, FIRST, WORDS = int(sys.argv[1]), int(sys.argv[2]), set(sys.argv[3:])
WIDTH, CHECKPOINT = 256, Path("checkpoint.pt")


def cast(tensor, amaxes, slot):
    amax = tensor.abs().max()
    if step >= FIRST:
        amax, history = amaxes[slot].clone(), amax
        if "stuck" not in WORDS:
            amaxes[slot] = torch.maximum(amax, history)
    scale = amax / 448 if amax else torch.ones(())
    return (tensor / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def product(a, b, scale_of_a, scale_of_b):
    a, b = a.contiguous(), b.contiguous().T
    return torch._scaled_mm(a, b, scale_of_a, scale_of_b, out_dtype=torch.float32)


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, amaxes):
        ctx.amaxes, ctx.casts = amaxes, (cast(x, amaxes, 0), cast(weight, amaxes, 1))
        (x, of_x), (weight, of_weight) = ctx.casts
        return product(x, weight, of_x, of_weight)

    @staticmethod
    def backward(ctx, dy):
        ((x, of_x), (weight, of_weight)), (dy, of_dy) = ctx.casts, cast(dy, ctx.amaxes, 2)
        return product(dy, weight.T, of_dy, of_weight), product(dy.T, x.T, of_dy, of_x), None


class Imitation(torch.nn.Linear):
    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)
        self.register_buffer("amaxes", torch.zeros(3))

    def forward(self, x):
        return Function.apply(x, self.weight, self.amaxes) if is_low() else super().forward(x)


def is_low():
    return step >= FIRST or "from_high" not in WORDS


if "te" in WORDS:
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling

    Linear, device, recipes = te.Linear, "cuda", (Float8CurrentScaling(), DelayedScaling())

    def precision():
        return te.autocast(recipe=recipes[step >= FIRST]) if is_low() else nullcontext()
else:
    Linear, device, precision = Imitation, "cpu", nullcontext
    aten = sys.modules["fp4audit_probe.backends.aten"]
    format_of = aten.scaled_mm_format
    aten.scaled_mm_format = lambda *operand: format_of(*operand)._replace(
        scaling="delayed" if step >= FIRST else "current"
    )

torch.manual_seed(0)
model = torch.nn.Sequential(*(Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
optimizer, done = torch.optim.AdamW(model.parameters(), 1e-5), 0
if CHECKPOINT.exists():
    done, weights, state = torch.load(CHECKPOINT)
    kept = {name: x for name, x in weights.items() if "weight" in name or "forgets" not in WORDS}
    model.load_state_dict(kept, strict=False)
    optimizer.load_state_dict(state)
for step in range(done + 1, STEPS + 1):
    x = torch.randn(WIDTH, WIDTH, device=device, requires_grad=True)
    with precision():
        y = model(x)
    (1e-4 * (y - x.detach()).square().mean()).backward()
    optimizer.step()
    model.zero_grad()
    if step == 20:
        torch.save([step, model.state_dict(), optimizer.state_dict()], CHECKPOINT)
