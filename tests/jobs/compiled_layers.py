"""Compiled blocks of hand-written FP8 layers on the CPU: compiled_layers.py [WORD]..."""

import functools
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

WORDS, WIDTH = set(sys.argv[1:]), 64
SCALED_MM = torch.ops.aten._scaled_mm.default


def cast(x, dtype=torch.float8_e4m3fn, *, is_signed=False):
    limit = torch.finfo(dtype).max
    amax = x.float().max() / 4 if is_signed else x.float().abs().max()
    scale = amax.clamp(min=1e-12) / limit
    scale = scale.log2().ceil().exp2() if "rescaled" in WORDS else scale
    return (x.float() / scale).clamp(-limit, limit).to(dtype), scale


def product(a, b):
    left, right = a[0].contiguous(), b[0].contiguous().T
    if "rescaled" in WORDS:
        one = torch.ones(())
        return torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16) * (a[1] * b[1])
    return torch._scaled_mm(left, right, a[1], b[1], out_dtype=torch.bfloat16)


def flipped(operand):
    return operand[0].T, operand[1]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, kind):
        ctx.kind, a, b = kind, cast(x), cast(weight)
        ctx.save_for_backward(*a, *b)
        return product(a, b)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors[:2], ctx.saved_tensors[2:]
        g = cast(dy, torch.float8_e5m2, is_signed=ctx.kind == "clipped")
        dx = None if ctx.kind == "cut" else product(g, flipped(weight))
        return dx, product(flipped(g), flipped(x)), None


class Linear(nn.Linear):
    def __init__(self, inputs, outputs, kind=""):
        super().__init__(inputs, outputs, bias=False, dtype=torch.bfloat16)
        self.kind = kind

    def forward(self, x):
        return Product.apply(x.flatten(0, 1), self.weight, self.kind).unflatten(0, x.shape[:2])


@torch.library.custom_op("job::starve", mutates_args=())
def starve(x: torch.Tensor) -> torch.Tensor:
    """Stands for a GPU that has no room for this once a backward pass has begun."""
    if torch._C._current_autograd_node() is not None:
        raise torch.cuda.OutOfMemoryError("out of memory")
    return torch.zeros_like(x)


starve.register_fake(lambda x: x.new_empty(x.shape))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        # They are defined in another order than they run.
        self.second = Linear(WIDTH, WIDTH, next(iter(WORDS & {"clipped", "cut"}), ""))
        self.first = Linear(WIDTH, WIDTH)
        self.up, self.down = Linear(WIDTH, 2 * WIDTH), Linear(2 * WIDTH, WIDTH)
        self.register_buffer("level", torch.ones(()))
        self.peak = None

    def forward(self, x):
        normed = F.rms_norm(x, [WIDTH])
        if "stateful" in WORDS:
            normed = normed + self.level.bfloat16()
            self.level.mul_(-1)
            self.peak = x.detach().amax()
        x = x + self.second(self.first(normed).tanh())
        if "shared" in WORDS:
            x = x + self.second(x.sin())
        if "routed" in WORDS:
            x = x[:, x[0, :, 0].argsort()]
        if "starved" in WORDS:
            x = x + starve(x.detach())
        if WORDS & {"dropout", "own_masks"}:
            x = F.dropout(x, 0.1)
        if "collective" in WORDS:
            x = x + torch.distributed._functional_collectives.all_reduce(
                x.detach().mean(), "sum", torch.distributed.group.WORLD
            )
        return (x + self.down(F.gelu(self.up(F.rms_norm(x, [WIDTH]))))).view(2, -1, WIDTH)


def miscompile(fault, graph, _inputs):
    """Stands for a compiler with a bug in its forward or its backward half."""
    gemms = graph.graph.find_nodes(op="call_function", target=SCALED_MM)
    if fault == "own_masks":  # no fault: Inductor draws its random numbers in its own way
        with graph.graph.inserting_before(gemms[0]):
            graph.graph.call_function(torch.ops.aten.rand.default, ([1],))
    elif fault == "wrong_scale":
        (gemm,) = (x for x in gemms if x.meta["val"].shape[1] == 2 * WIDTH)
        gemm.update_arg(3, gemm.args[2])
    elif fault:
        # What follows `down`'s Wgrad or Fprop is read by no GEMM of its region.
        shape = (WIDTH, 2 * WIDTH) if fault == "after_wgrad" else (160, WIDTH)
        *_, gemm = (x for x in gemms if x.meta["val"].shape == shape)
        with graph.graph.inserting_after(gemm):
            scaled = graph.graph.call_function(
                torch.ops.aten.mul.Scalar, (gemm, 0.5 if fault == "after_wgrad" else 3)
            )
        gemm.replace_all_uses_with(scaled, lambda user: user is not scaled)
    graph.recompile()
    return torch._functorch.aot_autograd.make_boxed_func(graph)


def compiled(module):
    forward, backward = (
        functools.partial(miscompile, next(iter(WORDS & faults), None))
        for faults in ({"wrong_scale", "after_fprop", "own_masks"}, {"after_wgrad"})
    )
    # The other one would recompute from a buffer that has changed since.
    partition = default_partition if "stateful" in WORDS else min_cut_rematerialization_partition
    backend = aot_autograd(fw_compiler=forward, bw_compiler=backward, partition_fn=partition)
    return torch.compile(module, backend="inductor" if "inductor" in WORDS else backend)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if "recomputed" in WORDS else layer(x)
        return x


torch.manual_seed(0)
model = Model()
if WORDS & {"collective", "sharded", "replicated"}:
    torch.distributed.init_process_group("gloo")
if "selective" in WORDS:
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.max.default])
    model.layers = nn.ModuleList(checkpoint_wrapper(x, context_fn=contexts) for x in model.layers)
if "replicated" in WORDS:
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1024  # so that the region is cut up
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.02)
if "whole" in WORDS:
    model = compiled(model)
else:
    model.layers = nn.ModuleList(map(compiled, model.layers))
if "sharded" in WORDS:
    mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in (*model.layers, model):
        torch.distributed.fsdp.fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(12):
    x = torch.randn(2, 80, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    loss = (model(x).float() - x.detach().roll(1, 2)).square().mean()
    loss.backward()
    gradients = [getattr(p.grad, "_local_tensor", p.grad) for p in (x, *model.parameters())]
    state = [loss, *gradients, *model.buffers(), torch.get_rng_state()]
    state += [block.peak for block in model.modules() if isinstance(block, Block)]
    sums = [each.double().sum().item() for each in state if each is not None]
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    sys.stdout.write(f"state {hash(tuple(sums))} {graphs}\n")
    optimizer.step()
    optimizer.zero_grad()
