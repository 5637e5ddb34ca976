"""DeepSpeed's engine."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..adapter import Adapter, Hook
from ..patching import FAILED, After, Call
from ..protection.remote_files import is_remote
from ..protection.skipping import Saver

if TYPE_CHECKING:
    from ..core import Probe


def _attach(probe: Probe, module: Any) -> None:
    """End steps with the engine's update: ZeRO steps torch's optimizer once for each group."""
    from ..backends.training_loop import optimizer_step

    def updating(engine: Any, *_: Any, **__: Any) -> After:
        after = optimizer_step(probe, engine.optimizer)

        def updated(result: Any) -> None:
            is_skipped = engine.fp16_enabled() and getattr(engine.optimizer, "overflow", False)
            after(FAILED if is_skipped else result)

        return updated

    def building(*_: Any, **__: Any) -> After:
        """Hide the step with which it may fill the optimizer's state."""
        probe.optimizer_depth += 1

        def built(_result: Any) -> None:
            probe.optimizer_depth -= 1

        return built

    def reducing(*_: Any, **__: Any) -> After:
        return lambda _result: probe.sums.after_partitioning()

    engine = module.DeepSpeedEngine
    probe.step_hooks.observe(engine, "__init__", building)
    probe.step_hooks.observe(engine, "_take_model_step", updating, breaks_graph=True)
    probe.sums.on_reductions.observe(engine, "allreduce_gradients", reducing, optional=True)


def _tagged_folder(call: Call) -> str:
    tag = call["tag"] or f"global_step{call.args[0].global_steps}"
    return f"{call['save_dir']}/{tag}"


_CHECKPOINT = Saver(
    "DeepSpeed's checkpoint",
    ("deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint",),
    result=lambda _call: True,
    may_write=lambda call: not is_remote(call["save_dir"]),
    needs_peers=True,
    folder=_tagged_folder,
)
ADAPTER = Adapter(
    ("deepspeed",),
    hooks=[Hook(["deepspeed.runtime.engine"], _attach, reads="DeepSpeed's steps")],
    savers=[_CHECKPOINT],
)
