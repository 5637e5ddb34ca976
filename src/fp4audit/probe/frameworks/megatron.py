"""Megatron: the precision in its config, the layers that it keeps high, and its training loop."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..adapter import Adapter, Hook
from ..events import Layer, Request, Selector
from ..patching import After, Call, substitute
from ..protection.remote_files import is_remote
from ..protection.skipping import Saver
from ..record import Record
from ..rehearsal.transports import Replacement, replace

if TYPE_CHECKING:
    from ..core import Probe
    from ..layers.naming import Placement

_CORE = "megatron.core.dist_checkpointing"
_RESILIENCY = "nvidia_resiliency_ext.checkpointing.async_ckpt.core"
# These turn nothing on by themselves. Bridge writes its mixed_precision over the model's format.
_SETTINGS = dict.fromkeys(("--fp8-recipe", "--fp4-recipe"), "Megatron") | dict.fromkeys(
    ("mixed_precision.fp8_recipe", "mixed_precision.fp4_recipe", "model.fp8", "model.fp4"), "Bridge"
)
_ALL_TO_ALL = {
    "moe_token_dispatcher_type": "alltoall",
    "moe_flex_dispatcher_backend": None,
    "moe_enable_deepep": False,
    "moe_ncclep_zero_copy": False,
    "moe_expert_rank_capacity_factor": None,
    "moe_paged_stash": False,
    # All-to-all would pad each sender's share. Without these, the experts pad what they receive.
    "moe_router_padding_for_quantization": False,
    "moe_router_padding_for_fp8": False,
}
_GRAPH_SCOPES = ("cuda_graph_modules", "cuda_graph_scope", "cuda_graph_scope_deprecated")
_EARLY_GRAPHS = ("enable_cuda_graph", "external_cuda_graph")


def _attach_config(probe: Probe, module: Any) -> None:
    probe.descriptions.describers.append(
        functools.partial(_describe, probe, module.TransformerConfig)
    )


def _attach_optimizer(probe: Probe, module: Any) -> None:
    """End steps with Megatron's optimizers, which are not torch's, and also clip and copy."""
    from ..backends.training_loop import optimizer_step

    observed: set[type] = set()

    def built(optimizer: Any, *_: Any, **__: Any) -> None:
        probe.boundaries.expect_optimizer()
        if type(optimizer) not in observed:
            observed.add(type(optimizer))
            step = functools.partial(optimizer_step, probe)
            probe.step_hooks.observe(type(optimizer), "step", step, breaks_graph=True)

    for cls in (module.MegatronOptimizer, module.ChainedOptimizer):
        probe.step_hooks.observe(cls, "__init__", built)


def _attach_launcher(probe: Probe, _module: Any) -> None:
    """Take no backward pass for a step: start-up runs some to compile fused functions."""
    probe.boundaries.expect_optimizer()
    probe.step_counters.append(
        lambda: sys.modules["megatron.training.global_vars"].get_args().curr_iteration + 1
    )


def _attach_schedules(probe: Probe, module: Any) -> None:
    """Find the loss of Megatron's own backward passes."""
    from torch.utils.weak import WeakIdKeyDictionary

    from ..backends.training_loop import backward_pass

    # A pipeline may free an output, the last stage's loss too, before or after its backward pass.
    freed: Any = WeakIdKeyDictionary()
    unscaled: list[Any] = []

    def freeing(out: Any, deallocate_pipeline_outputs: bool = False) -> None:
        if deallocate_pipeline_outputs and _may_be_a_loss(out):
            freed.setdefault(out, out.detach())

    def stepping(input_tensor: Any, output_tensor: Any, *_: Any, **__: Any) -> After:
        out = output_tensor[0] if isinstance(output_tensor, list) else output_tensor
        if _may_be_a_loss(out):
            unscaled.append(freed.get(out, out))
        return lambda _result: unscaled.clear()

    def running(output: Any, gradient: Any) -> After:
        loss = next(iter(unscaled), output) if gradient is None else None
        return backward_pass(probe, [output], loss)

    probe.step_hooks.observe(module, "deallocate_output_tensor", freeing, optional=True)
    probe.step_hooks.observe(module, "backward_step", stepping, optional=True)
    probe.step_hooks.observe(module, "custom_backward", running)


def _may_be_a_loss(out: Any) -> bool:
    return bool(getattr(out, "requires_grad", False) and out.numel() == 1)


def _attach_precision_file(probe: Probe, module: Any) -> None:
    def matching(matcher: Any, *_: Any, **__: Any) -> After:
        origin = "Megatron's precision file"
        return lambda key: probe.record.write(Selector(matcher.pattern, origin, key is not None))

    probe.descriptions.hooks.observe(module.GlobMatcher, "match", matching)


def _describe(probe: Probe, config_class: type, layer: Layer, placement: Placement) -> None:
    # Read after the first step, because Megatron changes its config once it is built.
    configs = [vars(module).get("config") for module in placement.chain]
    config: Any = next((c for c in reversed(configs) if isinstance(c, config_class)), None)
    if config is None:
        return
    layer_number = _number_globally(placement)
    fp4_recipe = getattr(config, "fp4", None) and getattr(config, "fp4_recipe", "nvfp4")
    precision = _precision(fp4_recipe, config.fp8 and config.fp8_recipe)
    has_precision_file = getattr(config, "quant_recipe", None) is not None
    kept_high_by = _keeps_high(config, placement, layer_number, bool(precision))
    layer.unconfigured = not (precision or kept_high_by)
    if precision:
        probe.record.write(Request(precision, "framework", "Megatron's TransformerConfig"))
    elif layer.unconfigured and not has_precision_file:
        for asked, setting in _without_format(config):
            probe.record.write(Request(asked, "framework", setting))
    per_module = getattr(vars(placement.chain[-1]).get("te_quant_params"), "training_recipe", None)
    if per_module is not None and _overrides(per_module, bool(precision and not kept_high_by)):
        declared = _precision(
            per_module.fp4_quantization_recipe, per_module.fp8_quantization_recipe
        )
        layer.declared, layer.declared_by = declared or "bf16", "Megatron's per-module recipe"
    elif kept_high_by:
        layer.declared, layer.declared_by = "bf16", kept_high_by
    elif has_precision_file and not precision:
        layer.declared, layer.declared_by = "bf16", "Megatron's precision file, which omits it"
    elif config.fp8 and not getattr(config, "fp8_wgrad", True):
        layer.declared, layer.declared_by = "bf16", "Megatron's fp8_wgrad"
        layer.declared_passes = "wgrad"


def _precision(fp4_recipe: Any, fp8_recipe: Any) -> str | None:
    """The precision of a recipe. A custom one may give any, and so is held to the widest."""
    if fp4_recipe:
        return "fp8" if _name(fp4_recipe) == "custom" else "nvfp4"
    if not fp8_recipe:
        return None
    return "mxfp8" if _name(fp8_recipe) == "mxfp8" else "fp8"


def _name(recipe: Any) -> str:
    return str(getattr(recipe, "value", recipe))


def _without_format(config: Any) -> Iterator[tuple[str, str]]:
    """What was asked for in vain. Recipes have a default, so mostly only the command line tells."""
    words = (argument.lstrip("+").partition("=") for argument in sys.argv)
    given = {name for name, _, value in words if value not in ("null", "None")}
    fp8 = _precision(None, config.fp8_recipe) or "fp8"
    for setting in sorted(given & _SETTINGS.keys()):
        yield "nvfp4" if "fp4" in setting else fp8, f"{_SETTINGS[setting]}'s {setting}"
    # Bridge gives the second to every job, those in BF16 too.
    defaults = ("delayed", "tensorwise") if "megatron.bridge" in sys.modules else ("delayed",)
    if _name(config.fp8_recipe) not in ("None", *defaults):
        yield fp8, "Megatron's fp8_recipe"


def _keeps_high(config: Any, placement: Placement, number: int | None, is_low: bool) -> str | None:
    if is_low and number and _is_bf16_end(config, number):
        return "Megatron's first_last_layers_bf16"
    if all(type(module).__name__ != "MultiTokenPredictionLayer" for module in placement.chain):
        return None
    # This setting came in 0.20, with the FP4 autocast. It clears the formats in a copy of `config`.
    if hasattr(config, "keep_mtp_in_bf16"):
        return "Megatron's keep_mtp_in_bf16" if config.keep_mtp_in_bf16 else None
    return "Megatron's multi-token prediction under FP4" if is_low and not config.fp8 else None


def _overrides(recipe: Any, is_quantized: bool) -> bool:
    flag = "override_quantized_autocast" if is_quantized else "override_nonquantized_autocast"
    return bool(getattr(recipe, flag, True))


def _number_globally(placement: Placement) -> int | None:
    """Number a block as a checkpoint does: each pipeline stage counts its own from 0."""
    for position, module in enumerate(placement.chain[1:]):
        number = vars(module).get("layer_number")
        is_decoder_layer = placement.names[position - 2 : position] == ["decoder", "layers"]
        is_bare_block_layer = placement.names[:position] == ["layers"]
        if isinstance(number, int) and (is_decoder_layer or is_bare_block_layer):
            placement.names[position] = str(number - 1)
            return number
    return None


def _is_bf16_end(config: Any, layer_number: int) -> bool:
    if not getattr(config, "first_last_layers_bf16", False):
        return False
    is_first = layer_number <= config.num_layers_at_start_in_bf16
    return bool(is_first or layer_number > config.num_layers - config.num_layers_at_end_in_bf16)


def _savers() -> list[Saver]:
    return [
        Saver(
            "Megatron's checkpoint",
            (
                "megatron.training.checkpointing:save_checkpoint",
                "megatron.checkpointing:save_checkpoint",  # in forks such as Megatron-DeepSpeed
            ),
            needs_peers=True,
        ),
        Saver(
            "Megatron-Core's checkpoint",
            (f"{_CORE}.serialization:save",),
            result=_empty_request,
            may_write=lambda call: not is_remote(call["checkpoint_dir"]),
            needs_peers=True,
            folder=lambda call: call["checkpoint_dir"],
        ),
    ]


def _empty_request(call: Call) -> Any:
    if not call["async_sharded_save"]:
        return None
    own = getattr(sys.modules.get(f"{_CORE}.strategies.async_utils"), "AsyncRequest", None)
    # `tuple` does nothing, and can be pickled for a worker process.
    return (own or import_module(_RESILIENCY).AsyncRequest)(tuple, (), [])


def skip_loading(record: Record, target: str, what: str) -> None:
    def start_afresh(*_: Any, **__: Any) -> tuple[int, int]:
        record.note(f"{what} was skipped: it checks a checkpoint among all ranks.")
        return 0, 0  # the iteration, and the operations so far

    substitute(target, start_afresh)


def replacements(model: Any) -> Iterator[Replacement]:
    """For Megatron-LM's arguments or a model's config, which name their settings alike."""
    yield Replacement("userbuffers", "overlapped GEMMs and their casts", {"tp_comm_overlap": False})
    pools = dict.fromkeys(("nccl_ub", "gtp_remat_nccl_ub", "gtp_expert_remat_nccl_ub"), False)
    pools["fsdp_manual_registration"] = False
    yield Replacement("NCCL's registered buffers", "NCCL's memory", pools)

    def has(*names: str) -> bool:
        return any(getattr(model, name, None) for name in names)

    is_flex = getattr(model, "moe_token_dispatcher_type", None) == "flex"
    # These are refused: without them, the experts would run other GEMMs.
    is_bound = has("moe_megakernel_backend", "moe_virtual_expert_load_balance")
    if not (is_flex and has("num_experts", "num_moe_experts")) or is_bound:
        return
    backend = str(getattr(model, "moe_flex_dispatcher_backend", "deepep"))
    yield Replacement(
        {"hybridep": "HybridEP", "ncclep": "NCCL EP"}.get(backend, "DeepEP"),
        "the bytes of expert traffic, and the experts' padding and memory",
        _ALL_TO_ALL,
    )
    wire = dict.fromkeys(("moe_dispatch_fwd_dtype", "moe_combine_bwd_dtype"), "bf16")
    yield Replacement("quantized dispatch", "the error of quantizing tokens to send them", wire)
    # All-to-all waits for the host to learn its sizes, unless they are padded to a capacity.
    if _graphs_experts(model) and not has("moe_pad_expert_input_to_capacity"):
        graphs: dict[str, Any] = {"cuda_graph_impl": "none"}
        graphs |= {name: [] for name in _GRAPH_SCOPES} | dict.fromkeys(_EARLY_GRAPHS, False)
        yield Replacement("CUDA graphs", "what the graphs capture", graphs)


def _graphs_experts(model: Any) -> bool:
    """Scopes are strings or enums, alone or in lists. With none, a graph has the whole layer."""
    scopes = str([getattr(model, name, None) for name in _GRAPH_SCOPES])
    parts = set(re.findall(r"\b[a-z]\w*", scopes)) - {"full"}
    is_on = getattr(model, "cuda_graph_impl", None) not in (None, "none")
    is_on |= any(getattr(model, name, False) for name in _EARLY_GRAPHS)
    waiting = {"moe"}
    if getattr(model, "moe_expert_capacity_factor", None) is not None:
        waiting.add("moe_preprocess")
    return "full_iteration" in parts or (is_on and (not parts or bool(parts & waiting)))


def _do_without_peers(record: Record) -> None:
    def validating(validate: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        replace(record, [args], replacements(args))
        return validate(args, *rest, **kwargs)

    substitute("megatron.training.arguments:validate_args", validating)
    skip_loading(record, "megatron.training.checkpointing:load_checkpoint", "Megatron's --load")


ADAPTER = Adapter(
    ("megatron.core",),
    hooks=(
        Hook(
            ["megatron.core.transformer.transformer_config"],
            _attach_config,
            reads="the precision that Megatron is given",
        ),
        Hook(["megatron.core.optimizer.optimizer"], _attach_optimizer),
        Hook(["megatron.core.pipeline_parallel.schedules"], _attach_schedules),
        Hook(["megatron.core.quantization.quant_config"], _attach_precision_file),
        Hook(["megatron.training.initialize"], _attach_launcher),
    ),
    savers=_savers(),
    do_without_peers=_do_without_peers,
    # For what is not replaced: a loop of the job's own, YAML, or a job that is on the fake backend.
    ways_out={
        "userbuffers": "turn off Megatron's tp_comm_overlap",
        "experts": "set Megatron's moe_token_dispatcher_type to alltoall, without virtual experts",
        "megakernel": "unset Megatron's moe_megakernel_backend and its options",
        "registered buffers": "turn off Megatron's nccl_ub",
    },
)
