"""What the probe records. Events are stored, so a field that is added needs a default."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

# Among the reasons for a look.
START, EVALUATION, SAVE, RESUME, END = "start", "evaluation", "save", "resume", "end"
STALL = "stall"

# The kind of a layer that is recorded only because it communicates.
COMMUNICATOR = "communicator"
# A collective of fewer bytes carries statistics, not a tensor of the model.
SMALL_BYTES = 4096
WARMUP, MEASURED, UNTRACED, INSPECTED = "warmup", "measured", "untraced", "inspected"
# Until this step, delayed scaling may still have the first scales, which flush small gradients.
DELAYED_SCALING_STEPS = 4
LOW_PRECISIONS = ("fp8", "mxfp8", "nvfp4", "mxfp4")
CUT = "cut"  # in place of a Dgrad's numbers: the layer gives its input no gradient
# The states of a gradient without a signal. Other ranks' shards of the second may have one.
ZEROS = ZERO, ZERO_SHARD = "zero", "zero-shard"
LOADING, COLLECTING, OTHER_WORK = "loading", "collecting", "other"  # the kinds of the host's work
# The parts of the NVFP4 pretraining recipe, as the settings of `nvfp4-recipe` name them.
HADAMARD, STOCHASTIC, WEIGHTS_2D = "hadamard_transform", "stochastic_rounding", "weight_scaling_2d"


def delayable_recipe(backend: str | None, precision: str | None, scaling: str | None) -> str:
    """How a GEMM is quantized, if its scales may come from a history. Only TE says if they do."""
    may_be_delayed = precision in LOW_PRECISIONS and (backend != "te" or scaling == "delayed")
    return f"{precision} {scaling}" if may_be_delayed else ""


class Event:
    """A line of a process's record: a JSON object whose "event" names its class."""

    is_measurement: ClassVar[bool] = False  # of one step or window, and so never a repetition

    def encode(self) -> str:
        return json.dumps({"event": type(self).__name__, **vars(self)}) + "\n"


@dataclass
class Process(Event):
    """The latest counts."""

    rank: int
    world_size: int
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    gpu: str | None = None
    gpu_uuid: str | None = None
    compute_capability: str | None = None
    allocator_peak_bytes: int | None = None
    gpu_bytes: int | None = None


@dataclass
class Opened(Event):
    """A window has opened. The events up to the next such are of it."""

    is_measurement = True
    window: int  # counted from 1


@dataclass
class Look(Event):
    """Heads the events of one look of a watched process."""

    rank: int
    world_size: int
    step: int  # its last
    is_own_step: bool  # the job counts so. Otherwise `step` is `count`
    count: int  # the steps of this process, without those of start-up
    number: int  # and with them, as its events have it
    steps: int
    reasons: list[str]
    is_whole: bool  # otherwise it may show a fault, but not that there is none
    every: int
    started: float  # the process
    time: float
    usual_passes: int | None = None  # the fewest backward passes of the steps just before it

    @property
    def file_name(self) -> str:
        return f"{self.time * 1e6:.0f}-step{self.step}-rank{self.rank}of{self.world_size}.gz"


@dataclass
class Step(Event):
    is_measurement = True
    number: int
    count: int  # since the count last began
    phase: str
    time: float


@dataclass
class Restart(Event):
    """The steps so far were start-up, so the count begins again."""

    after: int


@dataclass
class Rewind(Event):
    """A CUDA graph was captured in the step after this one, so all up to there is warm-up."""

    after: int


@dataclass
class Timing(Event):
    is_measurement = True
    step: int
    duration_us: float | None
    loss: float | None


class Scope(NamedTuple):
    """The state of te.autocast at a call."""

    # outside, on, disabled, default-recipe, positional-recipe or calibrating
    state: str = "outside"
    recipe: str | None = None
    source: str | None = None
    backward_override: str | None = None
    fp8_attention: bool = False


@dataclass
class Site(Event):
    """A way in which a GEMM was called. Its ranges' labels hold its id, whose last site counts."""

    is_measurement = True
    id: int
    layer: int
    pass_: str
    m: int
    k: int
    n: int
    groups: int
    backend: str
    precision: str
    operands: str
    scaling: str | None
    on_gpu: bool
    scope: Scope
    source: str | None
    recomputed: bool
    evaluating: bool  # its module was in eval mode
    captured: bool
    no_grad: bool = False
    overlapped: bool = False  # the library communicates inside this call
    step: int | None = None  # the first in which it was called
    untraced: bool = False  # it was called after the trace had ended
    lacks: str | None = None
    output_type: str | None = None


@dataclass
class Calls(Event):
    """How often each site was called in a step, by the host or by a graph's replay."""

    is_measurement = True
    step: int
    counts: dict[int, int]
    backward_passes: int | None = None  # that the host began, but not inside another


@dataclass
class Layer(Event):
    """Its fields are explained with the audit's table of layers."""

    id: int
    module: str
    kind: str
    type: str | None
    in_features: int
    out_features: int
    coarse: bool = False
    maps_to_vocabulary: bool = False
    maps_to_experts: bool = False
    converted: str | None = None
    quantized_weight: bool = False
    emulated: bool = False
    declared: str | None = None
    declared_by: str | None = None
    declared_passes: str = ""
    unconfigured: bool = False
    frozen: bool = False
    stage: int | None = None


@dataclass
class Replaced(Event):
    """A name that an earlier look knew now stands for a new layer."""

    module: str


@dataclass
class UnusedWeights(Event):
    """The modules with a weight matrix that no GEMM has used so far."""

    modules: list[str]


@dataclass
class Reached(Event):
    """A backward pass goes through an autograd.Function that ran these forward GEMMs."""

    layers: list[tuple[int, bool]]  # each with whether it was in eval mode
    is_sure: bool = True  # otherwise it may leave them out


@dataclass
class Gradients(Event):
    """One look at them."""

    is_measurement = True
    states: dict[int, str]  # of each layer that has one: alive, zero, zero-shard or non-finite
    step: int | None = None
    norm: float | None = None


@dataclass
class Numbers(Event):
    """A GEMM beside the exact product. The figures are explained with the audit's table."""

    is_measurement = True
    layer: int
    pass_: str
    figures: dict[str, float | None] = field(default_factory=dict)  # None is not finite
    unjudged: str | None = None


@dataclass
class Update(Event):
    """Its fields are explained with the audit's table of updates."""

    is_measurement = True
    layer: int
    changed: float
    holder: str
    learning_rate: float
    copies_moved: float | None = None


@dataclass
class Accumulation(Event):
    """A weight's gradient beside the sum of its passes. The audit's table explains the figures."""

    is_measurement = True
    layer: int
    figures: dict[str, float | None]


@dataclass
class Weights(Event):
    """Its fields are explained with the audit's table of weights."""

    is_measurement = True
    layer: int
    norm: float
    values: int
    stored: int | None = None
    gradient: int | None = None
    astray: float | None = None
    master_error: float | None = None
    lacks_gradient: bool = False


@dataclass
class Sketch(Event):
    """Its fields are explained with the audit's table of sketches."""

    is_measurement = True
    layer: int
    step: int
    gradient: str
    weights: str
    data: str | None = None


@dataclass
class Reference(Event):
    """A shape timed by itself: in BF16, or with its casts in the job's recipe."""

    shape: tuple[int, int, int]  # tokens, inputs and outputs
    quantized: bool
    pass_us: dict[str, float]


@dataclass
class Preview(Event):
    """Its fields are explained with the audit's table of previews. The latest counts."""

    layer: int
    tokens: int = 0
    seen_tokens: int = 0
    gradient: float = 0.0
    seen_gradient: float = 0.0
    impact: float = 0.0
    loss_unit: float = 0.0
    errors: dict[str, list[float]] = field(default_factory=dict)
    is_of_labels: bool = False
    looks_fresh: bool = False
    unseen: str | None = None
    path_in_stage: str | None = None


@dataclass
class Request(Event):
    precision: str
    origin: str
    detail: str
    source: str | None = None


@dataclass
class Recipe(Event):
    name: str
    precision: str | None
    scaling: str | None
    options: dict[str, str | bool | int | float | None]


@dataclass
class Option(Event):
    """A framework's setting that advice has to take into account."""

    name: str
    value: str


@dataclass
class Selector(Event):
    """A pattern in a framework's own settings has been tried on a layer."""

    pattern: str
    origin: str
    matched: bool


@dataclass
class Instructions(Event):
    """The precision in which a kernel's compiled code multiplies matrices, if it does."""

    kernel: str
    precision: str | None


@dataclass
class Attention(Event):
    pass_: str
    fp8: bool
    requested: bool


@dataclass
class Collective(Event):
    """A way in which a collective was called. The labels of its ranges hold its id."""

    id: int
    op: str
    type: str
    bits: int
    group_size: int
    group: str  # the description that the job gave it
    on_gpu: bool  # kernels carry it
    layer: int | None
    callers: list[str]  # the libraries' functions and autograd's node, from the innermost
    traits: list[str]  # explained in rules/collectives.toml
    group_stride: int | None = None


@dataclass
class Traffic(Event):
    """The calls and bytes of each collective in a step."""

    is_measurement = True
    step: int
    totals: dict[int, tuple[int, int]]


@dataclass
class HostWork(Event):
    """When the host was seen at one line, in Unix seconds. A look at its stack has no length."""

    is_measurement = True
    kind: str
    source: str | None
    spans: list[tuple[float, float]]


@dataclass
class Problem(Event):
    """Something could not be observed. This rules out a pass."""

    message: str
    hides_steps: bool = False


@dataclass
class Note(Event):
    message: str


@dataclass
class Rehearsing(Event):
    """The process has no peers: they are stood in for."""


@dataclass
class Stages(Event):
    """The ranks of this one's pipeline, as its framework declares them or as it sends to them."""

    ranks: list[int]
    declared: bool


def stage_ranks(seen: Sequence[Stages]) -> set[int]:
    """Context parallelism sends too, so a declaration is trusted first."""
    return {rank for each in [s for s in seen if s.declared] or seen for rank in each.ranks}


@dataclass
class Refusal(Event):
    """Why a rehearsal cannot go on."""

    message: str
    fix: str
    needs_rank: int | None = None  # it could, once that rank has run


@dataclass
class Wrote(Event):
    """The job changed a file for good."""

    path: str
    replaced: bool
    deleted: bool = False


@dataclass
class SkippedSave(Event):
    """The job asked a library to save or upload something, and that was not done."""

    saver: str  # such as "Megatron's checkpoint"


@dataclass
class Uncaught(Event):
    """An exception ended the process."""

    error: str


@dataclass
class Finished(Event):
    """The probe has all that it came for."""


EVENTS = {kind.__name__: kind for kind in Event.__subclasses__()}
