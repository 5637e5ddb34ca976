"""What a benchmark measured, as plain facts. This is what is saved; times are microseconds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import msgspec

# What a saved file may hold: more than any real figure, and far from overflowing the arithmetic.
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Amount = Annotated[float, msgspec.Meta(ge=0, lt=1e30)]


@dataclass
class Shape:
    """Linear layers of one size. Experts share the tokens evenly."""

    name: str
    tokens: Count
    inputs: Count
    outputs: Count
    calls: dict[str, Amount]  # of each pass, in the whole model or in one step of the job
    experts: Count = 1
    kept_high: str | None = None  # why these layers stay in BF16 by design

    @property
    def flops(self) -> int:
        """Of one call of any pass."""
        return 2 * self.tokens * self.inputs * self.outputs

    def mkn(self, pass_: str) -> tuple[int, int, int]:
        return {
            "fprop": (self.tokens, self.inputs, self.outputs),
            "dgrad": (self.tokens, self.outputs, self.inputs),
            "wgrad": (self.inputs, self.tokens, self.outputs),
        }[pass_]


class JobGemm(msgspec.Struct, rename={"pass_": "pass"}):
    """The calls of one kernel for one shape and pass in an audited job."""

    shape: str
    pass_: str
    precision: str
    scaling: str | None
    kernel: str | None
    calls: Amount  # in one step
    gemm_us: Amount  # of one call
    flops: Amount  # of one call; an expert's shape is padded, and this is not


@dataclass
class Job:
    """One step of an audited job, on its busiest rank."""

    gpu: str | None
    gpus: Count
    step_us: Amount | None  # as it would be sustained; None if the audit has no untraced steps
    busy_us: Amount | None
    gemms: list[JobGemm]
    steady: bool = True  # its timings can be trusted
    graphed: bool = False  # its GEMMs are replayed from CUDA graphs
    late_launch_share: Amount | None = None  # of its GEMMs, those that the GPU waited for
    power_capped: bool = False  # the card's power limit set its clock


@dataclass
class Workload:
    origin: str  # where the shapes came from
    shapes: list[Shape]
    layers: Count | None = None  # of a transformer
    job: Job | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Timing:
    """One pass of a shape under one recipe and mode."""

    rounds: list[list[Amount]]  # for each round, its samples of one call
    host_us: Amount | None = None  # what launching one call takes
    kernel: str | None = None
    executed: str | None = None  # the precision in the kernel's name; None if it has none

    @property
    def round_us(self) -> list[float]:
        """Each round's time, without its first third, which has the clock of the burst before."""
        return [statistics.fmean(samples[len(samples) // 3 :]) for samples in self.rounds]

    @property
    def us(self) -> float:
        return statistics.median(self.round_us)


@dataclass
class Measurement:
    """Either a timing of each pass, or the reason why there is none."""

    shape: str
    recipe: str
    mode: str
    passes: dict[str, Timing] = field(default_factory=dict)
    problem: str | None = None


@dataclass
class Record:
    workload: Workload
    gpu: str | None = None  # None if only the shapes were asked for
    versions: dict[str, str] = field(default_factory=dict)
    created: str | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # the reason for each recipe
    measurements: list[Measurement] = field(default_factory=list)
    constructed: str | None = None  # how, if these are not the samples of a real run

    def narrowed(self, recipes: Sequence[str], modes: Sequence[str]) -> "Record":
        kept = [each for each in self.measurements if each.recipe in recipes and each.mode in modes]
        left_out = {recipe: self.left_out[recipe] for recipe in recipes if recipe in self.left_out}
        return replace(self, measurements=kept, left_out=left_out)
