"""A small language model, in BF16 or with hand-written FP8 layers: against_bf16.py [WORD]..."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

WORDS = set(sys.argv[1:])
WIDTH, VOCABULARY, BLOCKS, EXPERTS = 64, 96, 4, 8
GRID = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])


def to_fp4(x):
    blocks = x.float().reshape(-1, 16)
    scale = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 6
    return (GRID[torch.bucketize(blocks / scale, (GRID[1:] + GRID[:-1]) / 2)] * scale).view(x.shape)


def product(a, b):
    if "fp4" in WORDS:
        return to_fp4(a).bfloat16() @ to_fp4(b).bfloat16().T
    largest = 448 / 2**16 if "margin" in WORDS else 448
    scales = [x.abs().max().float().clamp(min=1e-30) / largest for x in (a, b)]
    a, b = ((x / s).to(torch.float8_e4m3fn) for x, s in zip((a, b), scales, strict=True))
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, *scales, out_dtype=torch.bfloat16)


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, is_wrong):
        ctx.save_for_backward(x, weight)
        ctx.is_wrong = is_wrong
        return product(x, weight)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return product(dy, weight.T), product(dy.T, x.T.roll(int(ctx.is_wrong), 1)), None


class Linear(torch.nn.Linear):
    is_wrong = False

    def forward(self, x):
        if WORDS & {"fp8", "fp4"}:
            return Function.apply(x, self.weight, self.is_wrong)
        return super().forward(x)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = Linear(WIDTH, 2 * WIDTH, False), Linear(2 * WIDTH, WIDTH, False)
        self.dropout = torch.nn.Dropout(0.5 if "dropout" in WORDS else 0.0)

    def forward(self, x):
        return self.dropout(self.down(functional.gelu(self.up(functional.rms_norm(x, [WIDTH])))))


class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = torch.nn.ModuleList(Block() for _ in range(EXPERTS))

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).max(-1, keepdim=True)
        return sum(each(x) * gates * (chosen == n) for n, each in enumerate(self.experts))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        kinds = [Block] * (BLOCKS - 1) + [Routed if "experts" in WORDS else Block]
        self.layers = torch.nn.ModuleList(kind() for kind in kinds)
        self.head = torch.nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed.weight[tokens] if "indexed" in WORDS else self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


torch.manual_seed(1 if "other_seed" in WORDS else 0)
torch.set_num_threads(1)
model = Model().bfloat16()
model.layers[2].up.is_wrong = "wrong_wgrad" in WORDS
call = model.forward if "rootless" in WORDS else model
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for each in (*model.layers, model):
        fully_shard(each, mesh=mesh)
if "compiled" in WORDS:
    call = torch.compile(model, backend="aot_eager")
weights = dict(model.named_parameters())
masters = {name: weight.detach().float() for name, weight in weights.items()}
optimizer = torch.optim.AdamW(masters.values(), 3e-3 if "fast" in WORDS else 1e-6)
data = torch.Generator().manual_seed(int(os.environ.get("RANK", 0)) + 9 * ("other_data" in WORDS))
for _ in range(12):
    batch = torch.randint(VOCABULARY, (256,), generator=data)
    if "draws" in WORDS:  # as stochastic rounding does
        torch.rand(1)
    for tokens in batch.chunk(2 if "microbatches" in WORDS else 1):
        logits = call(tokens).float()
        loss = functional.cross_entropy(logits, (7 * tokens + 1) % VOCABULARY, reduction="sum")
        (loss / len(batch)).backward()
    if "clipped" in WORDS:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    for name, master in masters.items():
        is_halved = "halved" in WORDS and name.startswith("layers.1.")
        master.grad = weights[name].grad.float() / (2 if is_halved else 1)
    optimizer.step()
    for name, master in masters.items():
        weights[name].data.copy_(master)
    model.zero_grad()
    print(f"state {loss.item().hex()} {torch.get_rng_state().sum().item()}")
