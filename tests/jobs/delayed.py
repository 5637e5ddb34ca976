"""Turns on delayed scaling: delayed.py STEPS FIRST_DELAYED_STEP [WORD]...

It saves after step 20, and goes on from there if it finds that. Its gradients are so small that a
scale of 1 flushes them. With `te` the layers are Transformer Engine's. Otherwise they are written
by hand, and the probe is told that they have delayed scaling, unless they are `untold`.
Before that step they have current scaling, or high precision with `from_high`.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import grouped_kernel  # noqa: F401
import torch

STEPS, FIRST, WORDS = int(sys.argv[1]), int(sys.argv[2]), set(sys.argv[3:])
WIDTH, CHECKPOINT = 256, Path("checkpoint.pt")
# Of the input, the weight and the gradient.
DELAYED = [2] if "gradient_only" in WORDS else [0] if "clips" in WORDS else [0, 1, 2]
ENDS = torch.tensor([WIDTH // 2, WIDTH], dtype=torch.int32)  # of two experts' tokens


def cast(tensor, amaxes, slot):
    amax = tensor.abs().max()
    history, is_delayed = amaxes[slot].clone(), step >= FIRST and "current" not in WORDS
    if "stuck" not in WORDS and (is_delayed or "prepares" in WORDS):
        amaxes[slot] = torch.maximum(amax, history)
    if is_delayed and slot in DELAYED:
        amax = history
    if "clips" in WORDS and slot == 0 and step in (FIRST, FIRST + 1):
        amax = torch.ones(())  # a guess, until the history has two steps
    scale = amax / 448 if amax else torch.ones(())
    if "powers" in WORDS:
        scale = scale.log2().ceil().exp2()
    if "spoilt" in WORDS and step >= 21 and slot == 0:
        scale = scale / 100
    return (tensor / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def product(a, b, scale_of_a, scale_of_b):
    a, b = a.contiguous(), b.contiguous().mT
    scale_of_a = scale_of_a * (2 if "glitch" in WORDS and step == 21 else 1)
    if "grouped" in WORDS:
        of_a, of_b = scale_of_a.repeat(2, WIDTH), scale_of_b.repeat(2, WIDTH)
        scales = (of_a[0], of_b) if b.dim() == 3 else (of_a.flatten(), of_b.flatten())
        return torch._scaled_grouped_mm(a, b, *scales, ENDS).float()
    if "scaled_after" in WORDS:
        one = torch.ones(())
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32) * scale_of_a * scale_of_b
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
        return product(dy, weight.mT, of_dy, of_weight), product(x.T, dy.T, of_x, of_dy).mT, None


class Imitation(torch.nn.Linear):
    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)
        self.register_buffer("amaxes", torch.zeros(3))
        if "grouped" in WORDS:
            self.weight = torch.nn.Parameter(torch.randn(2, *sizes) / 32)

    def forward(self, x):
        if "rests" in WORDS and step > FIRST + 1 and self is model[0]:
            return x
        if is_low():
            return Function.apply(x, self.weight, self.amaxes)
        if "grouped" in WORDS:
            return (x.view(2, -1, WIDTH) @ self.weight.mT).flatten(0, 1)
        return super().forward(x)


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
    # Its recipes, too, are built before they are used.
    request = sys.modules["fp4audit_probe.install"].probe.request
    built = next((x for x in ("nvfp4", "mxfp8") if f"builds_{x}" in WORDS), None)
    name = f"{built.upper()}BlockScaling" if built else "DelayedScaling"
    request(built or "fp8", "unused-recipe", name)
    for origin in WORDS & {"recipe", "default-recipe", "converted"}:  # how it asks for FP8
        request("fp8", origin, "DelayedScaling")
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
