"""Holds the gradient that each quantized layer ends up with against what its passes gave it."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .. import events
from ..boundaries import is_capturing
from ..graphs import scratch
from ..hooks import Hooks
from ..instruments.gemms import Placed
from ..instruments.process import rank_and_world_size
from ..layers.lineage import leaf_of, nodes_behind
from ..layers.masters import find_masters, holders
from ..layers.owners import Layer, Layers
from ..layers.shards import is_partitioned
from ..layers.weights import local, matrices, weight_name, weight_of
from ..operands.tap import Tap
from ..operands.te import TeGemm, largest_groups
from ..patching import After, GradientHook, Patches
from ..record import Record
from .accounts import Account
from .comparison import Figures, exact_product, finite_values
from .kept_sums import KeptSum
from .reductions import Reductions, Terms
from .sampled_call import SampledCall
from .samples import is_readable

# Is given a Wgrad's result, and its sampled calls.
Count = Callable[[Any, list[SampledCall]], None]
# Where each of its optimizers lists the model's weights.
_DEEPSPEEDS_GROUPS = ("bit16_groups", "fp16_groups", "bf16_groups")


@dataclass
class _Followed:
    account: Account
    weight: Any
    group: int | None
    # Where its terms are read: at its GEMMs, or as autograd hands them over, which covers all uses.
    by_autograd: bool
    sees_additions: bool
    terms: Terms | None = None


class GradientSums:
    def __init__(
        self, record: Record, tap: Tap, layers: Layers, optimizers: "weakref.WeakSet[Any]"
    ) -> None:
        self._record, self._tap, self._layers, self._optimizers = record, tap, layers, optimizers
        self._followed: dict[Layer, _Followed | None] = {}
        self._kept: dict[Layer, KeptSum] = {}
        # As the window opened. While a layer runs, FSDP puts other tensors in their places.
        self._parameters: dict[Layer, dict[str, Any]] = {}
        self._has_passed = False  # a backward pass has begun since the last update
        self._hooks = Patches()
        self.on_reductions = Hooks(record)  # no traced window has these, which has its own
        self._reductions: Reductions | None = None
        self._tied: set[int] = set()
        # They stepped as the window opened, and so on the same backward pass as the one before.
        self._late_optimizers: set[int] = set()
        self._figures: list[tuple[Layer, Figures]] = []

    def attach(self, layers: Iterable[Layer]) -> None:
        owners = {layer: layer.owner() for layer in layers if layer.owner() is not None}
        self._parameters = {x: dict(owner._parameters.items()) for x, owner in owners.items()}
        modules = {id(m): m for root in self._layers.roots() for m in root.modules()}.values()
        uses = Counter(id(weight) for module in modules for weight in matrices(module).values())
        self._tied = {weight for weight, count in uses.items() if count > 1}
        if rank_and_world_size()[1] > 1:
            self.on_reductions.apply()
        self._hooks.apply()

    def before_gemm(self, gemm: Placed, operands: Any) -> Count | None:
        layer = gemm.forward.layer
        if layer not in self._followed:
            is_te = isinstance(operands, TeGemm)
            # The busiest expert stands for its layer.
            group = largest_groups(operands.sizes)[0] if is_te and operands.is_grouped else None
            followed = self._followed[layer] = self._follow(layer, group, is_te)
            if (holder := self._holder(layer, weight_name(layer, group))) is not None:
                device = (followed.weight if followed else holder).device
                terms = None
                if followed and followed.weight is holder and _is_reduced_from_grad(holder):
                    terms = followed.terms = Terms(holder)
                self._kept[layer] = KeptSum(holder, device, terms)
        followed = self._followed[layer]
        if followed is None or followed.by_autograd or gemm.pass_ != "wgrad":
            return None
        return _counter(followed, operands) if isinstance(operands, TeGemm) else None

    def before_backward(self, outputs: Sequence[Any]) -> None:
        followed = {id(each.weight): each for each in self._followed.values() if each}
        for node in nodes_behind(outputs):
            for before, _ in node.next_functions:
                each = followed.get(id(getattr(before, "variable", None)))
                if each and not _runs_te_layers(node):
                    each.by_autograd = True
        if torch._C._current_autograd_node() is None:
            for each in followed.values():
                _begin_pass(each)
            for kept in self._kept.values():
                kept.begin_pass(is_first=not self._has_passed)
            if self._reductions:
                self._reductions.begin_pass()
            elif terms := [each.terms for each in self._kept.values() if each.terms]:
                self._reductions = Reductions(terms)
            self._has_passed = True
            self._after_backward(outputs, self._end_pass)

    def before_reduction(self, tensors: list[Any]) -> After | None:
        """The job is about to sum these over ranks. The result is for when they hold the sums."""
        if not self._reductions or is_capturing():
            return None
        after = self._tap.quietly(self._reductions.reduce, tensors)
        return (lambda _result: self._tap.quietly(after)) if after else None

    def after_partitioning(self) -> None:
        """ZeRO 3 adds the last of a pass's gradients to its sums only after that has ended."""
        self._tap.quietly(self._end_pass, True)

    def before_update(self, optimizer: Any) -> None:
        if not self._followed:
            self._late_optimizers.add(id(optimizer))
            return
        stepping = self._late_optimizers | {id(optimizer)}
        if not isinstance(optimizer, torch.optim.Optimizer):
            stepping |= set(map(id, self._optimizers))
        for layer, trainer, gradient in self._ends(optimizer):
            if stepping.issuperset(map(id, [trainer] if trainer else self._optimizers)):
                self._figures.append((layer, self._figures_of(layer, gradient, optimizer)))
        self._forget()

    def flush(self) -> None:
        for layer, figures in self._figures:
            if figures and (values := finite_values(figures)).pop("size"):
                self._record.write(events.Accumulation(layer.id, values))
        self._figures.clear()

    def detach(self) -> None:
        self._forget()
        self._hooks.undo()
        self.on_reductions.undo()
        self._late_optimizers, self._parameters, self._figures = set(), {}, []

    def _forget(self) -> None:
        self._followed, self._kept, self._reductions, self._has_passed = {}, {}, None, False
        self._hooks.undo()
        self._hooks = Patches()
        self._hooks.apply()

    def _end_pass(self, of_partitions: bool = False) -> None:
        for each in self._kept.values():
            if is_partitioned(each.holder) == of_partitions:
                each.end_pass()

    def _quietly(self, work: Callable[..., None], *arguments: Any) -> None:
        self._tap.hooks.guarded(self._tap.quietly, work, *arguments)

    def _after_backward(self, outputs: Sequence[Any], work: Callable[[], None]) -> None:
        """Do this as the backward pass ends, after the callbacks in which DDP and FSDP reduce."""
        queue = torch.autograd.Variable._execution_engine.queue_callback

        def begin(_gradients: Any) -> None:
            handle.remove()
            queue(partial(queue, partial(self._quietly, work)))

        nodes = (getattr(each, "grad_fn", None) for each in outputs)
        if (node := next(filter(None, nodes), None)) is not None:
            handle = node.register_prehook(partial(self._tap.hooks.guarded, begin))

    def _holder(self, layer: Layer, name: str) -> Any:
        """The tensor whose gradient lasts from one backward pass to the next."""
        holder = self._parameters.get(layer, {}).get(name)
        # FSDP1 may give a module only a view of its flat parameter.
        view = getattr(layer.owner(), "__dict__", {}).get(name)
        if holder is None and torch.is_tensor(view) and hasattr(leaf_of(view), "_is_flat_param"):
            holder = leaf_of(view)
        # Megatron's FSDP lends main_grad out for one pass at a time.
        is_lent = getattr(holder, "overwrite_main_grad", False) or hasattr(holder, "get_main_grad")
        is_trained = holder is not None and holder.is_leaf and holder.requires_grad
        return holder if is_trained and not is_lent else None

    def _follow(self, layer: Layer, group: int | None, is_te: bool) -> _Followed | None:
        weight = weight_of(layer, group)
        if weight is None or not (weight.requires_grad and weight.is_leaf and weight.dim() == 2):
            return None
        account = Account(tuple(local(weight).shape), weight.device)
        # A hook of the job's may change a gradient on purpose, before its addition or after it.
        by_autograd = not is_te or id(weight) in self._tied or bool(weight._backward_hooks)
        sees_additions = not (weight._post_accumulate_grad_hooks or hasattr(weight, "main_grad"))
        followed = _Followed(account, weight, group, by_autograd, sees_additions)
        scratch.lasting(partial(_begin_pass, followed))
        self._hooks.add(GradientHook(weight, partial(self._quietly, _handed_over, followed)))
        arrived = partial(self._quietly, _arrived, followed)
        self._hooks.hold(partial(weight.register_post_accumulate_grad_hook, arrived))
        return followed

    def _ends(self, optimizer: Any) -> Iterator[tuple[Layer, Any, Any]]:
        """Each layer with its optimizer and the gradient that this gets, if known."""
        weights = {layer: kept.holder for layer, kept in self._kept.items()}
        # FSDP has put its shard in the place of the weight that the GEMMs read.
        weights |= {x: weight_of(x, each.group) for x, each in self._followed.items() if each}
        # A container may hold the same parameters as the optimizers inside it.
        held = holders(sorted(self._optimizers, key=lambda each: each is optimizer))
        apart = [each for each in weights.values() if each is not None and id(each) not in held]
        masters = find_masters(apart, self._optimizers)
        groups = (x for name in _DEEPSPEEDS_GROUPS for x in getattr(optimizer, name, ()))
        is_deepspeeds = type(optimizer).__module__.startswith("deepspeed.runtime")
        of_deepspeed = {id(each) for group in groups for each in group} if is_deepspeeds else set()
        for layer, weight in weights.items():
            trained, trainer = weight, held.get(id(weight))
            if master := masters.get(id(weight)):
                trainer, trained = master.optimizer, master.tensor
            gradient = getattr(weight, "main_grad", None)
            if id(weight) in of_deepspeed:
                gradient = _of_deepspeed(weight, optimizer)
            # One that steps later, or inside this one, may not have been given its gradient yet.
            elif trainer is optimizer or (trained is weight and trainer and gradient is None):
                gradient = getattr(trained, "decoupled_grad", trained.grad)
            yield layer, trainer, local(gradient)

    def _figures_of(self, layer: Layer, final: Any, optimizer: Any) -> Figures:
        followed, kept = self._followed[layer], self._kept.get(layer)
        of_kept = kept.figures() if kept else {}
        # Where Wgrad adds to main_grad, autograd hands over a placeholder.
        if not followed or (followed.by_autograd and hasattr(followed.weight, "main_grad")):
            return of_kept and of_kept | self._loss(kept, final, optimizer)
        # After a reduction, it holds terms that only other ranks know.
        is_whole = rank_and_world_size()[1] == 1 and _fits(final, followed.account)
        figures = followed.account.figures(final if is_whole else None)
        if of_kept and kept and kept.holder is not followed.weight:
            figures["carried"] = of_kept["carried"]
        return figures if is_whole else of_kept | figures | self._loss(kept, final, optimizer)

    def _loss(self, kept: KeptSum | None, final: Any, optimizer: Any) -> Figures:
        # ZeRO 2 empties `.grad` into a sum of its own, which no zero_grad reaches.
        if kept is None or getattr(optimizer, "partition_gradients", False):
            return {}
        return kept.loss(final, self._reductions)


def _is_reduced_from_grad(weight: Any) -> bool:
    is_kept_elsewhere = hasattr(weight, "main_grad") or is_partitioned(weight)
    is_own = local(weight) is weight and not is_kept_elsewhere
    return is_own and rank_and_world_size()[1] > 1 and not is_capturing()


def _of_deepspeed(weight: Any, optimizer: Any) -> Any:
    """With peers its reader would communicate, and with offloading it would move the job's data."""
    is_offloaded = any(getattr(optimizer, x, False) for x in ("cpu_offload", "offload_optimizer"))
    if is_offloaded or rank_and_world_size()[1] > 1:
        return None
    with suppress(ValueError):  # it has none
        return sys.modules["deepspeed.utils"].safe_get_full_grad(weight)
    return None


def _counter(followed: _Followed, gemm: TeGemm) -> Count:
    """Is made before the GEMM runs, since that may add to its output."""
    account, weight, adds = followed.account, followed.weight, gemm.given["accumulate"]
    kept: Any = getattr(weight, "main_grad", None)
    out = gemm.output(product := gemm.products[followed.group or 0])
    is_kept = is_readable(out) and is_readable(kept) and out.data_ptr() == kept.data_ptr()
    # Megatron's FSDP has each Wgrad overwrite a buffer that it reduces at once.
    writes = adds or (is_kept and not getattr(weight, "overwrite_main_grad", False))
    before = account.read(out) if writes and _fits(out, account) else None
    # A delayed Wgrad and a graph of the whole iteration run outside autograd.
    is_sent = followed.sees_additions and torch._C._current_autograd_node() is not None

    def count(result: Any, calls: list[SampledCall]) -> None:
        if not _fits(output := gemm.output(product, result), account):
            return
        account.dtype = (kept if is_readable(kept) else output).dtype
        term, exact = account.read(output), None
        for call in calls if followed.group is None else []:
            if call.left.slab.index is account.rows and call.right.slab.index is account.columns:
                exact = exact_product(call.left, call.right)
        if before is not None:
            account.write(before, term, adds, exact)
        elif is_sent:
            account.send(term)
        else:
            account.add(term)

    return count


def _begin_pass(followed: _Followed) -> None:
    gradient = local(followed.weight.grad)
    if followed.sees_additions:
        followed.account.begin_pass(gradient if _fits(gradient, followed.account) else None)


def _handed_over(followed: _Followed, gradient: Any) -> None:
    if followed.terms:
        followed.terms.send(gradient)
    if followed.by_autograd and _fits(gradient := local(gradient), account := followed.account):
        account.dtype = gradient.dtype
        (account.send if followed.sees_additions else account.add)(account.read(gradient))


def _arrived(followed: _Followed, weight: Any) -> None:
    if followed.terms:
        followed.terms.arrive()
    if followed.sees_additions and _fits(gradient := local(weight.grad), followed.account):
        followed.account.dtype = gradient.dtype
        followed.account.arrive(gradient)


def _fits(gradient: Any, account: Account) -> bool:
    return is_readable(gradient) and gradient.numel() == account.shape[0] * account.shape[1]


def _runs_te_layers(node: Any) -> bool:
    function = getattr(node, "_forward_cls", type(node))
    return function.__module__.startswith("transformer_engine") or "graph" in node.name().lower()
