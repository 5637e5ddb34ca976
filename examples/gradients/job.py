"""Two residual MLPs in a 2,000-step warm-up: job.py RECIPE [WORD]... See expected.toml."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from torch.distributed.fsdp import FullyShardedDataParallel
from transformer_engine.common import recipe as recipes

WORDS, RANK = set(sys.argv[2:]), int(os.environ.get("RANK", "0"))
WIDTH, TOKENS = (256, 512) if sys.argv[1] in ("nvfp4", "mxfp8") else (1024, 2048)
MICROBATCHES = 8 if "loud" in WORDS else 3
RECIPE = {
    "current": recipes.Float8CurrentScaling,
    "block": recipes.Float8BlockScaling,
    "nvfp4": recipes.NVFP4BlockScaling,
    "mxfp8": recipes.MXFP8BlockScaling,
    "delayed": lambda: recipes.DelayedScaling(fp8_dpa="attention" in WORDS),
    "forgetful": lambda: recipes.DelayedScaling(amax_history_len=2),
    "margin": lambda: recipes.DelayedScaling(margin=16),
}[sys.argv[1]]()
OVERLAPS = ("ub_overlap_ag", "ub_overlap_rs", "ub_bulk_dgrad", "ub_bulk_wgrad")
PLACE = {"device": "cuda", "dtype": torch.bfloat16}
# Of each expert. The last quarter of the buffer is spare.
SIZES = [TOKENS // 4, TOKENS // 2]
HOST, MASK = {}, {}
if "padded" in WORDS:
    ends = torch.tensor([0, TOKENS // 2, TOKENS * 3 // 4], dtype=torch.int32, device="cuda")
    MASK = {"cu_seqlens_q": ends, "cu_seqlens_kv": ends, "attn_mask_type": "padding_causal"}
elif "bidirectional" in WORDS:
    MASK = {"attn_mask_type": "no_mask"}


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        options = {"params_dtype": torch.bfloat16, "use_grouped_tensor": True}
        options["fuse_wgrad_accumulation"] = "fused" in WORDS
        self.up = te.GroupedLinear(len(SIZES), WIDTH, 3 * WIDTH, bias="bias" in WORDS, **options)
        self.down = te.GroupedLinear(len(SIZES), 3 * WIDTH, WIDTH, bias=False, **options)

    def forward(self, x, **first):
        sizes = torch.tensor(SIZES, device="cuda")
        y = self.down(F.gelu(self.up(F.rms_norm(x, [WIDTH]), sizes, **first)), sizes, **first)
        # Spare rows are never written.
        return x + F.pad(y[: sum(SIZES)], (0, 0, 0, TOKENS - sum(SIZES)))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        options = {"bias": False, "params_dtype": torch.bfloat16}
        options["fuse_wgrad_accumulation"] = "fused" in WORDS
        modes = ("column", "row") if "sequence" in WORDS else (None, None)
        if "sequence" in WORDS:
            options |= {"sequence_parallel": True, "tp_group": dist.group.WORLD}
        if "overlap" in WORDS:
            options |= dict.fromkeys(OVERLAPS, True)
        self.up = te.Linear(WIDTH, 3 * WIDTH, parallel_mode=modes[0], ub_name="fc1", **options)
        inner = WIDTH if "attention" in WORDS else 3 * WIDTH
        self.down = te.Linear(inner, WIDTH, parallel_mode=modes[1], ub_name="fc2", **options)
        if "attention" in WORDS:
            self.attention = te.DotProductAttention(WIDTH // 128, 128, qkv_format="bshd")

    def forward(self, x, is_first_microbatch=None):
        first = {"is_first_microbatch": is_first_microbatch}
        y = self.up(F.rms_norm(x, [WIDTH]), fp8_output="outputs" in WORDS, **first)
        if "attention" in WORDS:
            parts = y.view(2, TOKENS // 2, 3, -1, 128).unbind(2)
            y = self.attention(*(part.contiguous() for part in parts), **MASK).flatten(0, 1)
        return x + self.down(y if "outputs" in WORDS else F.gelu(y), **first)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        block = Experts if "experts" in WORDS else Block
        self.layers = torch.nn.ModuleList(block() for _ in range(2))
        self.offloading, self.commit = te.get_cpu_offload_context("te_offload" in WORDS, 1, 2)

    def forward(self, x, **options):
        if "te_offload" in WORDS:
            for layer in self.layers:
                with self.offloading:
                    x = layer(x, **options)
                x = self.commit(x)
            return x
        with torch.no_grad() if "resting" in WORDS else contextlib.nullcontext():
            x = self.layers[0](x, **options)
        return self.layers[1](x.detach() if "detached" in WORDS else x, **options)


def offload(tensor):
    """With `one_buffer`, the quantized activations of one shape all wait in the same place."""
    if type(tensor) is not torch.Tensor:
        return tensor
    copy = tensor.to("cpu", copy=True)
    is_shared = "one_buffer" in WORDS and tensor.dtype == torch.uint8 and TOKENS in tensor.shape
    return HOST.setdefault(tensor.shape, copy).copy_(copy) if is_shared else copy


def reload(tensor):
    return tensor.to("cuda", copy=True) if type(tensor) is torch.Tensor else tensor


def plant_faults_in_the_library():
    attend = tex.fused_attn_fwd
    if "leaky" in WORDS:
        no_mask, no_window = tex.NVTE_Mask_Type.NVTE_NO_MASK, (-1, -1)
        tex.fused_attn_fwd = lambda *x: attend(*x[:10], no_mask, x[11], no_window, *x[13:])
    if "interleaved" in WORDS:
        tex.swap_first_dims = lambda tensor, out: out.view(-1).copy_(tensor.reshape(-1))


def options(microbatch):
    if "late_cache" in WORDS:
        return {"is_first_microbatch": microbatch == MICROBATCHES - 1}
    if "always_first" in WORDS:
        return {"is_first_microbatch": True}
    return {"is_first_microbatch": microbatch == 0} if "cached" in WORDS else {}


def passes():
    total = 0
    for microbatch, x in enumerate(inputs):
        if "cleared" in WORDS:
            model.zero_grad()
        hooks = torch.autograd.graph.saved_tensors_hooks(offload, reload)
        with te.autocast(recipe=RECIPE), hooks if "offload" in WORDS else contextlib.nullcontext():
            y = model(x, **options(microbatch))
        loss = (y.float() - x.detach().roll(1, 1)).square().mean()
        (loss * (1e3 if "loud" in WORDS and microbatch == 6 else 1)).backward()
        total += loss.detach()
        for weight, master in masters.items() if "moved" in WORDS else ():
            master.grad = weight.grad.float() + (master.grad if microbatch else 0)
            weight.grad = None
    return total


def update():
    for weight, master in masters.items() if "moved" not in WORDS else ():
        master.grad = getattr(weight, "main_grad", weight.grad).float().clone()
    for held in trained if "replicas" in WORDS else ():
        dist.all_reduce(held.grad)
    torch.nn.utils.clip_grad_norm_(trained, 0.1)
    optimizer.step()
    schedule.step()
    for weight, master in list(masters.items())[: 2 if "half_copied" in WORDS else None]:
        weight.data.copy_(master)
    model.zero_grad()
    for weight in masters if "fused" in WORDS and "uncleared" not in WORDS else ():
        weight.main_grad.zero_()


if "RANK" in os.environ:
    dist.init_process_group("nccl")
if "overlap" in WORDS:
    in_fp8 = [te.UserBufferQuantizationMode.FP8]
    te.initialize_ub([2 * TOKENS, WIDTH], 2, quantization_modes=in_fp8, bootstrap_backend="gloo")
plant_faults_in_the_library()
torch.manual_seed(RANK if WORDS & {"own_seeds", "sequence"} else 0)
model = Model()
torch.manual_seed(1 + RANK)
inputs = [torch.randn(TOKENS, WIDTH, **PLACE, requires_grad=True) for _ in range(MICROBATCHES)]
if "fsdp" in WORDS:
    model = FullyShardedDataParallel(model, use_orig_params=True)
has_masters = WORDS & {"masters", "fused", "moved"}
masters = {weight: weight.detach().float() for weight in model.parameters()} if has_masters else {}
for weight, master in masters.items():
    if "fused" in WORDS:
        weight.main_grad = torch.zeros_like(master)
trained = list(masters.values() or model.parameters())
optimizer = torch.optim.AdamW(trained, 3e-4)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 2000)
if "layer_graphs" in WORDS:
    samples = tuple((torch.randn_like(inputs[0]).requires_grad_(),) for _ in model.layers)
    caching = {"cache_quantized_params": "cached" in WORDS}
    te.make_graphed_callables(tuple(model.layers), samples, enabled=True, recipe=RECIPE, **caching)
# The graphs go on reading the old memory.
old = [weight.data for weight in model.parameters()]
for weight in model.parameters() if "rehoused" in WORDS else ():
    weight.data = weight.data.clone()

graph = None
torch.cuda.synchronize()
torch.cuda.set_stream(stream := torch.cuda.Stream())
for step in range(5 if "short" in WORDS else 14):
    for x in inputs:
        x.data.normal_()
    if "iteration_graph" in WORDS and step == 2:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            total = passes()
    if graph:
        graph.replay()
    else:
        total = passes()
    update()
    print(f"rank {RANK} loss {total.item().hex()}", flush=True)
