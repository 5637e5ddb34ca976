"""Turns on delayed scaling: delayed.py STEPS FIRST_DELAYED_STEP [WORD]...

It saves after step 20, and goes on from there if it finds that. Its gradients are so small that a
scale of 1 flushes them. With `te` the layers are Transformer Engine's. Otherwise they are written
by hand, and the probe is told that they have delayed scaling, unless they are `untold`.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import torch

STEPS, FIRST, WORDS = int(sys.argv[1]), int(sys.argv[2]), set(sys.argv[3:])
WIDTH, CHECKPOINT = 256, Path("checkpoint.pt")


def cast(tensor, amaxes, slot):
    amax = tensor.abs().max()
    if step >= FIRST and (slot == 2 or "gradient_only" not in WORDS):
        amax, history = amaxes[slot].clone(), amax
        if "stuck" not in WORDS:
            amaxes[slot] = torch.maximum(amax, history)
    scale = amax / 448 if amax else torch.ones(())
    if "margin" in WORDS:
        scale = scale * 1.25
    if "powers" in WORDS:
        scale = scale.log2().ceil().exp2()
    if "spoilt" in WORDS and step >= 21 and slot == 0:
        scale = scale / 100
    return (tensor / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def product(a, b, scale_of_a, scale_of_b):
    a, b = a.contiguous(), b.contiguous().T
    scale_of_a = scale_of_a * (2 if "glitch" in WORDS and step == 21 else 1)
    if "row_wise" in WORDS:
        scale_of_a, scale_of_b = scale_of_a.repeat(WIDTH, 1), scale_of_b.repeat(1, WIDTH)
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
        # A kernel may get the gradient first or second.
        return product(dy, weight.T, of_dy, of_weight), product(x.T, dy.T, of_x, of_dy).T, None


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
if not WORDS & {"te", "untold"}:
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
elif "pretrained" in WORDS:
    model.load_state_dict(model.state_dict())
for step in range(done + 1, STEPS + 1):
    if "swapped" in WORDS and step == 21:
        for index in range(3):
            model[index] = Linear(WIDTH, WIDTH, bias=False)
        optimizer.add_param_group({"params": model.parameters()})
    x = torch.randn(WIDTH, WIDTH, device=device, requires_grad=True)
    with precision():
        y = model(x)
    (1e-4 * (y - x.detach()).square().mean()).backward()
    optimizer.step()
    model.zero_grad()
    if step == 20:
        torch.save([step, model.state_dict(), optimizer.state_dict()], CHECKPOINT)
