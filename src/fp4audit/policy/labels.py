"""Finds the high-precision GEMMs that a trace's labels put in a model's blocks, so in no head."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

from fp4audit.audit.model import Gemm, Layer
from fp4audit.data import load_rules
from fp4audit.figures.costs import MATERIAL_SHARE, work_shares
from fp4audit.policy.exemptions import exemption

# Dense blocks have no router, and a hybrid model may have experts in few of its blocks.
_LEAST_BLOCKS_WITH_ROUTERS = 0.25
_NUMBER = re.compile(r"\d{1,9}")


@dataclass
class _Label:
    high: list[Gemm] = field(default_factory=list)
    high_share: float = 0.0
    share: float = 0.0
    has_low: bool = False


def high_in_blocks(gemms: list[Gemm], is_high: Callable[[Gemm], bool]) -> dict[str, float]:
    """For one process: each such label, and the share of the work that ran high under it."""
    labels: dict[str, _Label] = defaultdict(_Label)
    for gemm, share in zip(gemms, work_shares(gemms), strict=True):
        if gemm.module:
            label = labels[gemm.module]
            label.share += share
            if not is_high(gemm):
                label.has_low = True
            elif not _has_an_exempt_shape(gemm):
                label.high.append(gemm)
                label.high_share += share
    # For a label with one of its numbers left out, the highest number under which all ran low.
    last_low: dict[tuple[str, str], int] = {}
    for name in (name for name, label in labels.items() if label.has_low and not label.high):
        for place, number in _places(name):
            last_low[place] = max(number, last_low.get(place, 0))
    found = {}
    for name in (name for name, label in labels.items() if label.high):
        if _block_of(name):
            # A router is one in every block, so a "gate" that ran low elsewhere is an MLP's.
            ran_low_elsewhere = any(place in last_low for place, _ in _places(name))
            is_suspect = ran_low_elsewhere or not _has_an_exempt_name(name)
        else:
            # Whatever else the numbers count, a head would come last.
            is_followed = any(last_low.get(place, 0) > number for place, number in _places(name))
            is_suspect = is_followed and not _pattern("heads").fullmatch(name)
        if is_suspect:
            found[name] = labels[name].high_share
    routers = _unnamed_routers(found, labels)
    return {name: share for name, share in found.items() if name not in routers}


def _unnamed_routers(found: dict[str, float], labels: dict[str, _Label]) -> set[str]:
    """Finds routers without a name of their own: a sliver of the work, in block after block."""
    work: dict[str, float] = defaultdict(float)
    for name, label in labels.items():
        work[_block_of(name)] += label.share
    work.pop("", None)
    slivers = {
        name: block
        for name, share in found.items()
        if (block := _block_of(name))
        and share <= MATERIAL_SHARE * work[block]
        and (labels[name].has_low or _pattern("nameless").fullmatch(name))
    }
    is_usual = len(set(slivers.values())) >= _LEAST_BLOCKS_WITH_ROUTERS * len(work)
    return set(slivers) if is_usual else set()


def _block_of(name: str) -> str:
    """The label up to its block's number or name; empty outside the blocks."""
    rules = load_rules("ranges")["blocks"]
    patterns = (*rules["numbered"], rules["unnumbered"])
    match = next(filter(None, (re.search(each, name, re.IGNORECASE) for each in patterns)), None)
    if not match or _pattern("heads").fullmatch(name[: match.start()].rstrip("./")):
        return ""
    return name[: match.end()]


def _places(name: str) -> Iterator[tuple[tuple[str, str], int]]:
    """Each number of a label, with the text before and after it."""
    for match in _NUMBER.finditer(name):
        yield (name[: match.start()], name[match.end() :]), int(match[0])


def _has_an_exempt_name(name: str) -> bool:
    rules = load_rules("layers")
    # Without the profiler's numbers, and the class that Transformer Engine's own range adds.
    path = re.sub(r"_\d+\b|\.Linear$", "", name).replace("/", ".").lower()
    names = (rules["router"]["names"], rules["adapter"]["names"])
    is_other = re.fullmatch(rf"(?:.*\.)?{load_rules('ranges')['blocks']['others']}", path)
    return bool(is_other) or any(re.fullmatch(each, path) for each in names)


def _has_an_exempt_shape(gemm: Gemm) -> bool:
    if gemm.groups > 1 and _pattern("attention").search(gemm.module or ""):
        return True
    _, inputs, outputs = gemm.forward_shape
    layer = Layer(gemm.rank, "", "linear", in_features=inputs, out_features=outputs)
    return exemption(layer, is_last=False) is not None


@cache
def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(load_rules("ranges")["blocks"][key], re.IGNORECASE)
