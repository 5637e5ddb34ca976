"""The least time that a rank's collectives need on a cluster's links. An estimate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import NamedTuple

from fp4audit.audit.model import Collective
from fp4audit.errors import InputError

_BYTES_PER_US_IN_A_GB_PER_S = 1e3


@dataclass(frozen=True)
class Links:
    """One GPU's link speeds, in GB/s each way."""

    nvlink: float
    network: float
    domain: float = 8  # the consecutive ranks that NVLink joins

    @classmethod
    def parse(cls, text: str) -> "Links":
        pairs = (part.strip().partition("=") for part in text.split(","))
        try:
            links = cls(**{name: float(value) for name, _, value in pairs})
        except (TypeError, ValueError):
            links = cls(0, 0)
        is_sound = all(1e-3 <= getattr(links, each.name) < math.inf for each in fields(cls))
        if not is_sound or links.domain % 1:
            raise InputError(
                f"--links {text}: write one GPU's GB/s each way, such as nvlink=450,network=50. "
                "Add domain=72 where NVLink joins 72 GPUs rather than 8."
            )
        return links


class Load(NamedTuple):
    """Bytes each way in a step."""

    nvlink: float
    network: float

    def least_us(self, links: Links) -> dict[str, float]:
        """The time that each link needs. Both work at once, so the longer one counts."""
        return {
            "NVLink": self.nvlink / links.nvlink / _BYTES_PER_US_IN_A_GB_PER_S,
            "the network": self.network / links.network / _BYTES_PER_US_IN_A_GB_PER_S,
        }


def load_of(rows: Iterable[Collective], domain: float) -> Load:
    """Sums up one rank's traffic. What it sends and what it receives travel side by side."""
    sent, received = [0.0, 0.0], [0.0, 0.0]
    for row in rows:
        if row.group_size:
            for link, share in enumerate(_shares(row, row.group_size, domain)):
                if row.op != "recv":
                    sent[link] += share * row.per_step(row.bytes)
                if row.op != "send":
                    received[link] += share * row.per_step(row.bytes)
    return Load(*map(max, sent, received))


def _shares(row: Collective, ranks: int, domain: float) -> tuple[float, float]:
    """The shares of the whole tensor that go over NVLink and over the network."""
    near = min(ranks, math.ceil(domain / (row.group_stride or 1)))  # of the group, in one domain
    far = 1 - near / ranks
    if row.op in ("send", "recv"):
        return (1.0, 0.0) if near > 1 else (0.0, 1.0)
    if row.op == "all_to_all":
        return (near - 1) / ranks, far
    # What a domain lacks crosses the network once, shared among its GPUs, which pass it on.
    whole, network = 1 - 1 / ranks, far / near
    if row.op == "broadcast":
        whole, network = 1.0, 1 / near if far else 0.0
    passes = 2 if row.op == "all_reduce" else 1
    return passes * (whole - network), passes * network
