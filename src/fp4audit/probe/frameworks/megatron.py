"""Megatron: the precision in its config, the layers that it keeps high, and its training loop."""

from __future__ import annotations

import functools
import sys
from importlib import import_module
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

from ..adapter import Adapter, Hook
from ..events import Layer, Request, Selector
from ..patching import After, Call, substitute
from ..protection.remote_files import is_remote
from ..protection.skipping import Saver
from ..record import Record

if TYPE_CHECKING:
    from ..core import Probe
    from ..layers.naming import Placement

_BRIDGE = "megatron.bridge.training"
_BRIDGE_CONVERTERS = {"save_megatron_model", "save_megatron_mimo_model"}
_CORE = "megatron.core.dist_checkpointing"
_RESILIENCY = "nvidia_resiliency_ext.checkpointing.async_ckpt.core"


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
    layer.unconfigured = precision is None
    if precision:
        probe.record.write(Request(precision, "framework", "Megatron's TransformerConfig"))
    elif not has_precision_file and (request := _recipe_without_format(config)):
        probe.record.write(request)
    per_module = getattr(vars(placement.chain[-1]).get("te_quant_params"), "training_recipe", None)
    kept_high_by = _keeps_high(config, placement, layer_number) if precision else None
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


def _recipe_without_format(config: Any) -> Request | None:
    """The request of a chosen recipe. Recipes have a default, so only the command line tells."""
    flags = {argument.partition("=")[0] for argument in sys.argv}
    if "--fp4-recipe" in flags:
        return Request("nvfp4", "framework", "Megatron's --fp4-recipe")
    if "--fp8-recipe" in flags or _name(config.fp8_recipe) not in ("delayed", "None"):
        precision = _precision(None, config.fp8_recipe) or "fp8"
        return Request(precision, "framework", "Megatron's --fp8-recipe")
    return None


def _keeps_high(config: Any, placement: Placement, layer_number: int | None) -> str | None:
    if layer_number and _is_bf16_end(config, layer_number):
        return "Megatron's first_last_layers_bf16"
    classes = {type(module).__name__ for module in placement.chain}
    if not config.fp8 and "MultiTokenPredictionLayer" in classes:
        return "Megatron's multi-token prediction under FP4"
    return None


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
            "Megatron-Bridge's checkpoint",
            # The second also leads to a job's own checkpoint manager.
            (
                f"{_BRIDGE}.checkpointing:save_checkpoint",
                f"{_BRIDGE}.train:save_checkpoint_and_time",
            ),
            may_write=_converts_locally,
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


def _converts_locally(call: Call) -> bool:
    """Whether the job imports its first weights from another format, to train from those."""
    callers = {frame.f_code.co_name for frame, _ in walk_stack(sys._getframe())}
    return bool(callers & _BRIDGE_CONVERTERS) and not is_remote(call["state"].cfg.checkpoint.save)


def _empty_request(call: Call) -> Any:
    if not call["async_sharded_save"]:
        return None
    own = getattr(sys.modules.get(f"{_CORE}.strategies.async_utils"), "AsyncRequest", None)
    # `tuple` does nothing, and can be pickled for a worker process.
    return (own or import_module(_RESILIENCY).AsyncRequest)(tuple, (), [])


def _skip_loading(record: Record) -> None:
    def start_afresh(*_: Any, **__: Any) -> tuple[int, int]:
        record.note("Megatron's --load was skipped: it checks a checkpoint among all ranks.")
        return 0, 0  # the iteration, and the operations so far

    substitute("megatron.training.checkpointing:load_checkpoint", start_afresh)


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
    do_without_peers=_skip_loading,
)
