"""Hands the operands of each linear layer's GEMMs to the instrument that looks at them."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..boundaries import is_capturing
from ..graphs import scratch
from ..graphs.grafts import Grafts
from ..instrument import Instrument, Step, Window
from ..instruments.gemms import Gemms, Placed
from ..layers.owners import LINEAR, Layer
from ..layers.tape import in_custom_function
from ..numerics.samples import UnseenError
from ..patching import After, Before, Patches
from ..record import Record
from .te import Originals


class Consumer(Protocol):
    needs_whole_tensors: bool  # otherwise only a sample of each is kept

    def before_gemm(self, gemm: Placed, operands: Any) -> After | None:
        """`operands` is a `TeGemm` or a `TorchGemm`; None where a backend has none to offer."""

    def after_module(self, module: Any, x: Any, y: Any) -> None:
        """A module that is followed has made `y` of `x`, with gradients on if it trains."""

    def on_error(self, error: Exception) -> None:
        """Tensor work has failed."""


class Tap(Instrument):
    def __init__(self, record: Record, gemms: Gemms) -> None:
        super().__init__(record)
        self.consumer: Consumer | None = None
        self.originals = Originals(self.quietly, self.pass_on)
        self.grafts = Grafts(self.hooks)
        # The quantized calls of each layer and pass that this window's consumer was not shown.
        self.withheld: Counter[tuple[Layer, str]] = Counter()
        self.forward_only: set[int] = set()  # modules that are followed under no_grad too
        self._may_graft = self._was_connected = False
        self._thread, self._unseen = gemms.thread, gemms.unseen
        self._module_hooks = Patches()
        self.hooks.observe(torch.cuda.CUDAGraph, "replay", self._before_replay)

    def attach(self, window: Window, step: Step) -> None:
        # A trace knows a graph's kernels by its capture.
        self._may_graft = not window.is_traced

    def connect(self, consumer: Consumer, modules: Iterable[Any] | None) -> None:
        """Serve a consumer until the window closes. `modules` are followed, or with None all are.

        Hooks on all modules change what torch.compile traces, so known ones get their own.
        """
        self.consumer, self.originals.are_whole = consumer, consumer.needs_whole_tensors
        self._was_connected = True
        hook = self.hooks.wrap(lambda *_: None, self._after_module)
        if modules is None:
            self._module_hooks.hold(
                partial(torch.nn.modules.module.register_module_forward_hook, hook)
            )
        for module in modules or ():
            # Before the hooks that reshard the weight or gather the output.
            self._module_hooks.hold(partial(module.register_forward_hook, hook, prepend=True))
        self._module_hooks.apply()

    def disconnect(self) -> None:
        """Free every tensor that is kept."""
        self.consumer = None
        self.originals.clear()

    def detach(self) -> None:
        self.disconnect()
        self._module_hooks.undo()
        self._module_hooks, self._was_connected = Patches(), False
        self.withheld.clear()
        self.forward_only.clear()
        self.grafts.remove()

    def pass_on(self, before: Before, /, *args: Any, **options: Any) -> After | None:
        """Call a hook now, or, if a graph is being captured, in a replay of that."""
        if self.grafts.is_recording:
            return self.grafts.postpone(before, *args, **options)
        return before(*args, **options)

    def around(
        self, leave: After | None, operands: Callable[..., Any], *given: Any
    ) -> After | None:
        """Pass on a GEMM that has just been placed, and that `leave` closes."""
        if leave is None or (gemm := self._thread.latest).forward.layer.kind != LINEAR:
            return leave
        if operands is no_operands:
            gemm.forward.layer.hides_operands = True
        if self.grafts.is_recording:
            gemm.forward.layer.is_graphed = True
            self.grafts.label(gemm)
        elif self.consumer is None:
            if self._was_connected:
                self._withhold([gemm])
            return leave
        tell = partial(self._tell, gemm, operands)
        # Only Transformer Engine's GEMMs can be judged without their module's hooks.
        is_te = gemm.call.backend == "te" and operands is not no_operands
        after = self.hooks.guarded(*([self.pass_on] if is_te else []), tell, *given)

        def leave_and_tell(result: Any) -> None:
            leave(result)
            after(result)

        return leave_and_tell if after else leave

    def quietly(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Do tensor work that neither the job nor the rest of the probe can see."""
        if (consumer := self.consumer) is None or (is_capturing() and not scratch.is_in_use()):
            return None
        try:
            # Selective checkpointing would count these matmuls among the job's.
            with (
                self._unseen(),
                torch.no_grad(),
                _disable_current_modes(),
                torch._C._DisableAutocast(),
            ):
                return work(*arguments)
        except UnseenError:
            return None
        except Exception as error:
            consumer.on_error(error)
            return None

    def _tell(self, gemm: Placed, operands: Callable[..., Any], *given: Any) -> After | None:
        return self.consumer.before_gemm(gemm, operands(*given)) if self.consumer else None

    def _before_replay(self, graph: Any) -> None:
        if not (self._may_graft and self._was_connected) or is_capturing():
            return
        is_grafted = False
        if (consumer := self.consumer) is not None:
            try:
                with self._unseen():
                    is_grafted = self.grafts.before_replay(graph, self.originals.make_lasting)
            except Exception as error:
                # Other graphs would read samples that this one never takes.
                self.disconnect()
                consumer.on_error(error)
        gemms = self.grafts.labels_of(graph)
        self._withhold(each for each in gemms if not is_grafted or each.call.backend != "te")

    def _withhold(self, gemms: Iterable[Placed]) -> None:
        self.withheld.update(
            (forward.layer, pass_)
            for call, forward, pass_ in gemms
            if call.is_low and not forward.no_grad
        )

    def _after_module(self, module: Any, args: Any, output: Any) -> None:
        if not (self.consumer and args and isinstance(output, torch.Tensor)):
            return
        # Only its graph shows what a module did. A checkpoint runs it again to make one.
        if torch.is_grad_enabled():
            self.quietly(self.consumer.after_module, module, args[0], output)
        elif id(module) in self.forward_only and not in_custom_function():
            x = args[0].detach() if isinstance(args[0], torch.Tensor) else args[0]
            self.quietly(self.consumer.after_module, module, x, output)


def no_operands(*_: Any) -> None:
    """For a backend whose GEMMs are given only quantized buffers."""
