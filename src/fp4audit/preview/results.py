"""What a preview finds."""

from dataclasses import dataclass, field
from functools import cached_property

from fp4audit.audit.model import OPERANDS, Gap

PASSES = tuple(OPERANDS)
WRITTEN_BY = "Written by `fp4audit preview`"
LIMITS = (
    "Impact is the damage to the forward pass at today's weights, estimated from one step. "
    "It does not predict the final loss of a training run."
)


@dataclass(eq=False)
class PreviewedLayer:
    """A linear layer, over all ranks that hold a part or a copy of it."""

    module: str
    path_in_stage: str  # its name within its pipeline stage, which is what Megatron matches
    in_features: int
    out_features: int
    flops: int
    is_grouped: bool = False
    impact: float | None = None
    errors: dict[str, float | None] = field(default_factory=dict)
    by_design: str | None = None  # why it stays high in any case
    unjudged: str | None = None  # a table of rules/preview.toml


@dataclass
class Survey:
    """All that one run shows, before any choice is made."""

    recipe: str
    command: str
    device: str | None
    rows: list[PreviewedLayer]  # in the model's order
    is_in_nats: bool  # impact is a KL divergence; otherwise only its ratios have a meaning
    is_fresh: bool
    tokens: int  # the most that any dense layer was judged on
    gaps: list[Gap]
    warnings: list[str]
    notes: list[str]
    frameworks: list[str] = field(default_factory=list)

    @cached_property
    def candidates(self) -> list[PreviewedLayer]:
        """The layers that the recipe would quantize."""
        return [row for row in self.rows if not row.by_design]

    @cached_property
    def ranked(self) -> list[PreviewedLayer]:
        judged = (row for row in self.candidates if row.impact is not None and self.impact)
        return sorted(judged, key=lambda row: -(row.impact or 0))

    @cached_property
    def impact(self) -> float:
        return sum(row.impact or 0 for row in self.candidates)

    @cached_property
    def flops(self) -> int:
        return sum(row.flops for row in self.candidates)

    def impact_share(self, *rows: PreviewedLayer) -> float:
        return sum(row.impact or 0 for row in rows) / (self.impact or 1)

    def work_share(self, *rows: PreviewedLayer) -> float:
        return sum(row.flops for row in rows) / (self.flops or 1)


@dataclass
class Preview:
    survey: Survey
    budget: float  # a share of the candidates' GEMM work
    kept: list[PreviewedLayer]  # in the model's order
    last: list[PreviewedLayer]  # what the same budget buys at the model's end

    @cached_property
    def high(self) -> set[PreviewedLayer]:
        return {*self.kept, *(row for row in self.survey.rows if row.by_design)}

    @property
    def is_complete(self) -> bool:
        return not self.survey.gaps
