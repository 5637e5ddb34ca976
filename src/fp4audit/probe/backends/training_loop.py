"""PyTorch's part in the training loop: modules, optimizers, backward passes, graphs, profiler."""

import functools
import weakref
from typing import Any

import torch

from ..adapter import way_out
from ..boundaries import BACKWARD, OPTIMIZER, is_capturing
from ..core import Probe
from ..events import UNTRACED
from ..hooks import hide_from_dynamo, is_wrapper
from ..labels import label
from ..layers.weights import local
from ..patching import FAILED, After
from ..profilers import Kineto


def attach(probe: Probe, _torch: Any) -> None:
    observe, partial = probe.step_hooks.observe, functools.partial
    _observe_optimizers(probe)
    probe.step_hooks.replace(torch.autograd, "_engine_run_backward", partial(_counting, probe))
    for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
        observe(torch._C, name, probe.facts.before_peak_reset, optional=True)
    _observe_modules(probe)
    observe(torch.cuda.CUDAGraph, "capture_begin", partial(_capture_begin, probe))
    observe(torch.cuda.CUDAGraph, "replay", partial(_replay, probe))
    if not (probe.plan.preview or probe.plan.every):
        observe(torch.autograd.profiler.profile, "_prepare_trace", partial(_second_profiler, probe))


def _observe_modules(probe: Probe) -> None:
    """Not `Module.__init__`, whose wrapper Dynamo could not trace. A copy registers nothing."""
    hooks, note, library = probe.step_hooks, probe.layers.add_module, torch.nn.modules.module
    hook = hooks.wrap(lambda *_: None, note)
    hooks.hold(functools.partial(library.register_module_module_registration_hook, hook))
    hooks.hold(functools.partial(library.register_module_parameter_registration_hook, hook))
    hooks.observe(torch.nn.Module, "__setstate__", note)
    # For good: Python stops caching a class's attributes once that has been changed too often.
    hooks.observe(torch.nn.Module, "__getstate__", lambda _module: _without_our_hooks)


def _observe_optimizers(probe: Probe) -> None:
    hooks = probe.step_hooks

    def observing(add_hooks: Any) -> Any:
        def add_hooks_and_observe(step: Any) -> Any:
            hooks.guarded(probe.boundaries.expect_optimizer)
            observe = functools.partial(optimizer_step, probe)
            return hooks.wrap(add_hooks(step), observe, breaks_graph=True)

        return add_hooks_and_observe

    def note(optimizer: Any, *_: Any, **__: Any) -> None:
        probe.optimizers.add(optimizer)

    # torch passes the `step` of every optimizer class through this as its first instance is made.
    hooks.replace(torch.optim.Optimizer, "profile_hook_step", observing)
    hooks.observe(torch.optim.Optimizer, "add_param_group", note)


def optimizer_step(probe: Probe, optimizer: Any, /, *args: Any, **kwargs: Any) -> After:
    """Observe a call of an optimizer's `step`. One that wraps others counts once."""
    probe.optimizer_depth += 1
    is_outermost = probe.optimizer_depth == 1
    # A closure runs the forward and backward passes inside `step`.
    has_closure = any(map(callable, (*args, *kwargs.values())))
    has_range = False
    if probe.schedule.window.instruments:
        if is_outermost and not has_closure:
            probe.schedule.before_update(optimizer)
            if has_range := probe.schedule.window.is_traced and probe.schedule.begin():
                probe.profiler.push(label("optimizer", 0))
        probe.schedule.tell("before_optimizer", optimizer)

    def after(result: Any) -> None:
        probe.optimizer_depth -= 1
        if has_range:
            probe.profiler.pop()
        if is_outermost and result is not FAILED:
            if has_closure:
                probe.schedule.before_update(optimizer)
            if probe.looks:
                probe.looks.note_optimizer(optimizer)
            probe.boundaries.happened(OPTIMIZER, id(optimizer))

    return after


def _counting(probe: Probe, original: Any) -> Any:
    """Observes backward passes, but only counts those that `watch` expects between its looks."""
    observed = probe.step_hooks.wrap(original, functools.partial(_backward, probe))
    is_traced = torch.compiler.is_dynamo_compiling

    @functools.wraps(original)
    def counted(*args: Any, **kwargs: Any) -> Any:
        if is_traced() or probe.backward_passes >= probe.expected_passes:
            return observed(*args, **kwargs)
        probe.backward_passes += not probe.backward_depth
        probe.backward_depth += 1
        try:
            return original(*args, **kwargs)
        finally:
            probe.backward_depth -= 1

    hide_from_dynamo(counted)
    return counted


def _backward(probe: Probe, outputs: Any, *_: Any, **__: Any) -> After:
    parts = list(map(local, outputs))  # tensor parallelism leaves the loss a DTensor
    return backward_pass(probe, outputs, parts[0] if _is_loss(parts) else None)


def backward_pass(probe: Probe, outputs: Any, loss: Any) -> After:
    thread = probe.gemms.tape.thread
    is_training = probe.backward_depth == 0 and not probe.runs_on_samples()
    if probe.schedule.window.instruments:
        is_readable = is_training and not is_capturing()
        probe.schedule.tell("before_backward", outputs, loss if is_readable else None)
    probe.backward_depth += 1
    probe.backward_passes += is_training
    thread.nested_backwards += 1

    def after(result: Any) -> None:
        probe.backward_depth -= 1
        thread.nested_backwards -= 1
        if is_training and result is not FAILED:
            if probe.boundaries.sign == BACKWARD:
                probe.schedule.before_update()
                probe.boundaries.happened(BACKWARD)
            if probe.looks:
                probe.looks.after_backward()

    return after


def _is_loss(outputs: Any) -> bool:
    is_single = len(outputs) == 1 and type(outputs[0]) is torch.Tensor
    return is_single and outputs[0].numel() == 1


def _without_our_hooks(state: Any) -> None:
    """A job may copy or pickle a module in mid-window. `state` is a copy of its attributes."""
    for name in ("_forward_hooks", "_forward_pre_hooks") if isinstance(state, dict) else ():
        hooks = state.get(name, {})
        if own := [key for key, hook in hooks.items() if is_wrapper(hook)]:
            state[name] = type(hooks)((key, x) for key, x in hooks.items() if key not in own)


def _capture_begin(probe: Probe, graph: Any, *_: Any, **__: Any) -> None:
    # Starting a profiler in the middle of a capture would spoil it.
    probe.schedule.begin()
    probe.schedule.rewind()
    probe.boundaries.capturing_graph = weakref.ref(graph)
    step = probe.schedule.step.count
    if probe.looks:
        probe.looks.before_capture(graph)
    elif probe.schedule.window.phase == UNTRACED and step < probe.plan.total_steps:
        probe.record.problem(
            f"a CUDA graph was captured in step {step}, where no GEMM is recorded; "
            f"give --warmup {step}"
        )
    if isinstance(probe.profiler, Kineto) and probe.schedule.window.is_traced:
        probe.profiler.has_seen_graphs = True
        ways = ["use --profiler nsys", way_out(probe.frameworks, "graphs")]
        probe.record.problem(
            "torch.profiler cannot tell which layer a kernel replayed from a CUDA graph belongs "
            f"to; {', or '.join(filter(None, ways))}"
        )


def _replay(probe: Probe, graph: Any) -> After:
    return lambda _result: probe.boundaries.replayed(graph)


def _second_profiler(probe: Probe, session: Any) -> None:
    """Settle a clash with the script's own profiler: CUPTI serves one at a time."""
    ours = probe.profiler
    if not isinstance(ours, Kineto):
        session.kineto_activities.discard(torch.profiler.ProfilerActivity.CUDA)
        probe.record.note(
            "The script's own torch.profiler recorded no GPU activity: nsys had the GPU."
        )
    elif session is not ours.session and not ours.stopped:
        ours.on_exit()
        probe.record.problem(
            "the script starts torch.profiler itself; turn that off, or use --profiler nsys"
        )
