"""What precision was asked of each GEMM."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from fp4audit.audit.model import Audit, Gemm, Layer, Request
from fp4audit.figures.costs import by_rank
from fp4audit.policy.blocks import layers_at_the_ends
from fp4audit.policy.exemptions import (
    FEW_ROWS,
    FORWARD_ONLY,
    HEAD,
    ROUTER,
    exemption,
    first_of_head,
    has_few_rows,
    last_layer,
)
from fp4audit.policy.settings import Expectation, Settings
from fp4audit.precision import BITS, MIXED, falls_short, is_low, lowest

END = "a block at the model's start or end"


class Wanted(NamedTuple):
    precision: str | None = None
    asked_by: str | None = None
    exempt: str | None = None  # why it may run high


class Departures(NamedTuple):
    """The GEMMs that did not simply run as the job asked."""

    fallbacks: list[Gemm]
    overquantized: list[Gemm]
    exempt: list[Gemm]


_RANK = attrgetter("rank")
_ALL_BUT_THE_RANK = attrgetter(*(each.name for each in fields(Layer) if each.name != "rank"))


class Intent:
    def __init__(self, audit: Audit, settings: Settings) -> None:
        self.default = default_request(audit, settings)
        self._map = settings.precision_map
        self._guards_heads = settings.of("unexpected-quantization")["heads_and_routers"]
        ends = settings.of("precision-fallback")
        self._ends = layers_at_the_ends(audit, ends["start_share"], ends["tail_share"])
        self._gemms = audit.gemms
        self._layers = {(layer.rank, layer.module): layer for layer in audit.layers}
        self.by_rank: Mapping[int, list[Gemm]] = by_rank(audit.gemms)
        self._last, self._first_of_head = _ends_of_ranks(audit, self.by_rank)
        self._is_stated = settings.expect is not None
        is_declared = any(layer.declared for layer in audit.layers)
        self._is_refined = bool(self._map or self._guards_heads or is_declared)
        self._decided: dict[object, Wanted] = {}

    def layer_of(self, gemm: Gemm) -> Layer | None:
        return self._layers.get((gemm.rank, gemm.module or ""))

    def of(self, gemm: Gemm) -> Wanted:
        if (layer := self.layer_of(gemm)) is None:
            return self.default
        if gemm.forward_only and layer.kind == "linear":
            return Wanted(gemm.executed) if is_low(gemm.executed) else Wanted(exempt=FORWARD_ONLY)
        is_last = layer is self._last.get(layer.rank)
        opens_head = layer is self._first_of_head.get(layer.rank)
        key = (gemm.pass_, gemm.executed, is_last, opens_head, _ALL_BUT_THE_RANK(layer))
        if (wanted := self._decided.get(key)) is None:
            reason = HEAD if opens_head else exemption(layer, is_last)
            wanted = self._decided[key] = self._decide(layer, reason, gemm.pass_, gemm.executed)
        return self._relaxed(gemm) or wanted if wanted is self.default else wanted

    def _relaxed(self, gemm: Gemm) -> Wanted | None:
        """What only this call can tell, where nothing but the default speaks of its layer."""
        if not is_low(gemm.executed):
            return Wanted(exempt=FEW_ROWS) if has_few_rows(gemm, self._most_tokens) else None
        if gemm.recipe == "CustomRecipe" and not self._is_stated:
            return Wanted(gemm.executed, "its CustomRecipe")
        return None

    @cached_property
    def _most_tokens(self) -> int:
        linear = {layer.module for layer in self._layers.values() if layer.kind == "linear"}
        calls = set(map(attrgetter("module", "pass_", "m"), self._gemms))
        return max((m or 0 for name, p, m in calls if p == "fprop" and name in linear), default=0)

    def is_head(self, gemm: Gemm) -> bool:
        layer = self.layer_of(gemm)
        return layer is not None and exemption(layer, layer is self._last.get(layer.rank)) == HEAD

    def is_fallback(self, gemm: Gemm) -> bool:
        return falls_short(gemm.executed, self.of(gemm).precision or "")

    def is_overquantized(self, gemm: Gemm) -> bool:
        return _runs_below(gemm.executed, self.of(gemm).precision)

    @cached_property
    def departures(self) -> Departures:
        # A GEMM that ran in the default precision departs only where something refines that.
        plain = None if self._is_refined else self.default.precision
        pairs = ((gemm, self.of(gemm)) for gemm in self._gemms if gemm.executed != plain)
        odd = [gemm for gemm, wanted in pairs if wanted.exempt or gemm.executed != wanted.precision]
        return Departures(
            list(filter(self.is_fallback, odd)),
            list(filter(self.is_overquantized, odd)),
            [gemm for gemm in odd if self.of(gemm).exempt],
        )

    def _decide(self, layer: Layer, reason: str | None, pass_: str, executed: str) -> Wanted:
        if layer.declared_passes and pass_ not in layer.declared_passes.split():
            layer = replace(layer, declared=None, declared_by=None)
        if firm := self._firm_request(layer, pass_, reason):
            is_high = not is_low(firm.precision) and executed in BITS and BITS[executed] >= 16
            return firm if is_high else firm._replace(exempt=None)
        entry = self._entry(layer, pass_)
        if layer.declared and not entry:
            return Wanted(layer.declared, layer.declared_by)
        asked = Wanted(entry.precision, entry.origin) if entry else self.default
        if is_low(executed) and not falls_short(executed, asked.precision or ""):
            return asked
        if not entry and layer.module in self._ends and _suits_an_end(executed):
            reason = reason or END
        return Wanted(exempt=reason) if reason else asked

    def _firm_request(self, layer: Layer, pass_: str, reason: str | None) -> Wanted | None:
        """A request that no exemption relaxes: for high precision, or for this very layer."""
        is_declared_high = layer.declared and not is_low(layer.declared)
        # "layers.*" asks for low precision of the layers that can have it, not of their routers.
        entry = self._entry(layer, pass_, explicitly=bool(reason or is_declared_high))
        if entry and (reason or is_declared_high or not is_low(entry.precision)):
            return Wanted(entry.precision, entry.origin, reason or "kept high by the precision map")
        if is_declared_high:
            why = (layer.declared_passes and reason) or f"kept high by {layer.declared_by}"
            return Wanted(layer.declared, layer.declared_by, why)
        if self._guards_heads and reason in (HEAD, ROUTER) and not layer.declared:
            return Wanted("bf16", "the setting heads_and_routers", reason)
        return None

    def _entry(self, layer: Layer, pass_: str, explicitly: bool = False) -> Expectation | None:
        for entry in reversed(self._map):
            patterns = entry.matching(layer.module, pass_)
            if explicitly and is_low(entry.precision):
                patterns = [pattern for pattern in patterns if not pattern.has_wildcard]
            if patterns:
                return entry
        return None


def _ends_of_ranks(
    audit: Audit, gemms: Mapping[int, list[Gemm]]
) -> tuple[dict[int, Layer], dict[int, Layer | None]]:
    """Each rank's `last_layer` and `first_of_head`. What only a backward pass ran is neither."""
    last, first = {}, {}
    for rank, rows in groupby(sorted(audit.layers, key=_RANK), _RANK):
        own = [layer for layer in rows if layer.kind == "linear"]
        forward = {gemm.module for gemm in gemms.get(rank, []) if gemm.pass_ == "fprop"}
        ran = [layer for layer in own if layer.module in forward]
        if layer := last_layer(reversed(ran), own):
            last[rank], first[rank] = layer, first_of_head(layer, ran)
    return last, first


def _runs_below(executed: str, requested: str | None) -> bool:
    if requested is None or executed == requested:
        return False
    if executed == MIXED:
        return not is_low(requested)
    return BITS.get(executed, 16) < min(BITS.get(requested, 16), 16)


def _suits_an_end(executed: str) -> bool:
    return executed == "mxfp8" or BITS.get(executed, 0) >= 16


def default_request(audit: Audit, settings: Settings) -> Wanted:
    """The one request that covers every linear layer and pass."""
    if settings.expect:
        return Wanted(settings.expect, settings.expected_by)
    if framework := _lowest(_of_origin(audit, "framework")):
        return framework
    recipes = _of_origin(audit, "recipe")
    # A recipe that was built while none was ever passed on is a lost one, unless the script
    # builds one of each kind to choose from.
    unused = _of_origin(audit, "unused-recipe")
    if not recipes and len({request.precision for request in unused}) == 1:
        recipes = unused
    converted = {
        layer.converted
        for layer in audit.layers
        if layer.converted and (layer.declared_passes or not layer.declared)
    }
    conversions = [
        Request(precision, "converted", "converted layers") for precision in sorted(converted)
    ]
    asked = _lowest(recipes + _of_origin(audit, "converted") + conversions)
    earlier = _lowest(_of_origin(audit, "earlier"))
    if earlier and (asked is None or asked.precision != earlier.precision):
        asked = earlier
    asked = asked or _lowest(_of_origin(audit, "default-recipe"))
    ran = lowest({gemm.executed for gemm in audit.gemms if not gemm.forward_only})
    if ran and (asked is None or BITS[ran] < BITS[asked.precision or ran]):
        return Wanted(ran, "the lowest precision that ran")
    return asked or Wanted()


def _of_origin(audit: Audit, origin: str) -> list[Request]:
    return [request for request in audit.requests if request.origin == origin]


def _lowest(requests: list[Request]) -> Wanted | None:
    precision = lowest({request.precision for request in requests})
    request = next((request for request in requests if request.precision == precision), None)
    if request is None:
        return None
    return Wanted(precision, request.detail + (f" at {request.source}" if request.source else ""))
