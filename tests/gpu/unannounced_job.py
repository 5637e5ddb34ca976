"""410 steps that change in step 130, with no evaluation or save to announce it.

unannounced_job.py CHANGE
"""

import sys
from contextlib import nullcontext

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe as recipes
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

CHANGE, CHANGES_IN, STEPS = sys.argv[1], 130, 410
WIDTH, VOCABULARY = 512, 2048


def has(change):
    return change == CHANGE and step >= CHANGES_IN


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        options = {"hidden_dropout": 0, "attention_dropout": 0, "attn_input_format": "bshd"}
        self.layers = torch.nn.ModuleList(
            te.TransformerLayer(WIDTH, 4 * WIDTH, 4, bias=False, **options) for _ in range(3)
        )
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.lm_head = torch.nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens, is_first):
        x = self.embed(tokens)
        for index, layer in enumerate(self.layers):
            is_off = has("one_block_off") and index == 1
            with te.autocast(enabled=False) if is_off else nullcontext():
                if has("recomputed"):
                    x = te.checkpoint(layer, x, use_reentrant=False)
                else:
                    x = layer(x, is_first_microbatch=is_first)
            if has("no_gradient") and index == 0:
                x = x.detach() + 0 * x
        return self.lm_head(self.norm(x))


def change_once():
    global recipe
    if has("margin"):
        recipe.margin = 20
    elif has("stuck_amax"):
        recipe = recipes.DelayedScaling(amax_compute_algo=lambda history: history[0] / 64)
    elif has("frozen_scales"):
        FP8GlobalStateManager.reduce_and_update_fp8_tensors = lambda *_, **__: None
        model.layers[1].layernorm_mlp.layer_norm_weight.data *= 16
        masters[model.layers[1].layernorm_mlp.layer_norm_weight] *= 16
    elif has("overflow"):
        model.layers[2].register_full_backward_pre_hook(lambda _, dy: (dy[0] * float("inf"),))
    elif has("to_delayed"):
        recipe = recipes.DelayedScaling()
    elif has("to_blocks"):
        recipe = recipes.Float8BlockScaling()
    elif has("frozen_on_purpose"):
        model.layers[0].requires_grad_(False)
    elif has("plain_linear"):
        attention = model.layers[1].self_attention
        attention.proj = Plain(attention.proj.weight)


class Plain(torch.nn.Linear):
    name = None

    def __init__(self, weight):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.weight = weight

    def forward(self, x, **_):
        return super().forward(x), x.new_empty(0)


torch.manual_seed(0)
model = Model().to("cuda", torch.bfloat16)
is_delayed = CHANGE in ("margin", "stuck_amax", "frozen_scales", "delayed_all_along")
recipe = recipes.DelayedScaling() if is_delayed else recipes.Float8CurrentScaling()
masters = {weight: weight.detach().float() for weight in model.parameters()}
optimizer = torch.optim.AdamW(masters.values(), 3e-4, fused=True)
for step in range(1, STEPS + 1):
    if step == CHANGES_IN:
        change_once()
    rate = max(0, 1 - step / 390) if has("rate_to_zero") else min(1, step / 100)
    optimizer.param_groups[0]["lr"] = 3e-4 * rate
    for microbatch in range(4 if has("larger_batch") else 2):
        tokens = torch.randint(VOCABULARY, (2, 1024 if has("larger_batch") else 256), device="cuda")
        if has("last_microbatch_only"):
            model.zero_grad()
        with te.autocast(enabled=not has("off"), recipe=recipe):
            logits = model(tokens, microbatch == 0 and not has("stale_copies"))
        targets = tokens.roll(-1, 1).flatten()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets).backward()
    left_out = set(model.layers[1].parameters())
    for weight, master in masters.items():
        is_lost = weight.grad is None or (has("not_updated") and weight in left_out)
        master.grad = None if is_lost else weight.grad.float()
    optimizer.step()
    if not has("never_emptied"):
        model.zero_grad()
    for weight, master in masters.items():
        if not (has("not_copied_back") and weight in left_out):
            weight.data.copy_(master)
