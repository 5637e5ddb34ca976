"""Which layer and pass a GEMM gets, and what its job meant, with real jobs on the CPU."""

import re
from collections import Counter

import pytest
from scripts import training, write
from support import JOBS, fp4audit, needs_torch, report_on

from fp4audit.audit import store
from fp4audit.audit.model import NUMBERS_ASKED
from fp4audit.policy.exemptions import ADAPTER, FEW_ROWS, FORWARD_ONLY, HEAD, PRODUCT

pytestmark = needs_torch
PASSES = ("fprop", "dgrad", "wgrad")


@pytest.fixture
def check(tmp_path):
    def run(script, *arguments, options=("--expect", "fp8")):
        saving = ("--profiler", "torch", "--format", "json", "--save", "run.fp4audit", *options)
        result = fp4audit("check", *saving, JOBS / script, *arguments, cwd=tmp_path)
        assert "observed" not in result.gaps
        return result, store.load(tmp_path / "run.fp4audit")

    return run


def calls(audit):
    return Counter({(gemm.module, gemm.pass_): gemm.calls for gemm in audit.gemms})


def exempt(result):
    return {(g["module"], g["exempt"]) for g in result.json["gemms"] if g["exempt"]}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_and_eager_blocks_share_their_names(check, backend):
    result, audit = check("regions.py", backend)

    leaves = ("wq", "wk", "wo", "w1", "w3", "w2")
    modules = [f"layers.{block}.{leaf}" for block in "01" for leaf in leaves]
    modules += ["experts.w1", "experts.w3", "experts.w2", "output"]
    wanted = Counter({(module, pass_): 5 for module in modules for pass_ in PASSES})
    assert calls(audit) == wanted + Counter({(f"layers.1.{x}", "recompute"): 5 for x in leaves})
    assert exempt(result) == {("output", HEAD)}
    experts = {(g.module, g.forward_shape, g.groups) for g in audit.gemms if "experts" in g.module}
    assert experts == {
        ("experts.w1", (80, 64, 96), 4),
        ("experts.w3", (80, 64, 96), 4),
        ("experts.w2", (80, 96, 64), 4),
    }


def test_compiled_layers_get_no_names_by_guesswork(check):
    _, audit = check("regions.py", "aot_eager", "spare")

    first = {layer.module: layer.coarse for layer in audit.layers if "layers.0." in layer.module}
    named = dict.fromkeys(("layers.0.w1", "layers.0.w2", "layers.0.w3"), False)
    assert first == {"layers.0.64x64": True, **named}


@pytest.mark.parametrize(("steps", "seen"), [((6,), 6), ((10, 11, 12), 12), ((12,), 12)])
def test_a_change_is_seen_in_the_first_step_with_hooks(check, steps, seen):
    _, audit = check("field.py", "changes", *steps)

    changed = {(g.module, g.pass_, g.since_step) for g in audit.gemms if g.dispatched == "bf16"}
    assert changed == {(g.module, g.pass_, seen) for g in audit.gemms if g.dispatched == "fp32"}


@pytest.mark.parametrize(
    ("style", "besides_the_head"),
    [
        ("eval_mode", set()),
        ("frozen_middle", set()),
        ("attends", {("matmul", PRODUCT)}),
        ("rollouts", {(module, FORWARD_ONLY) for module in ("layers.0", "layers.2", "tail")}),
        ("small", {("down", ADAPTER), ("up", ADAPTER), ("per_batch", FEW_ROWS)}),
    ],
)
def test_what_is_high_by_design(check, style, besides_the_head):
    result, audit = check("field.py", style)

    assert exempt(result) == {("tail", HEAD), *besides_the_head}
    assert not any(gemm.since_step or gemm.untraced for gemm in audit.gemms)


@pytest.mark.parametrize(
    "style",
    [
        "eval_mode",
        "frozen_middle",
        "frozen_middle recomputed",
        "frozen_middle recomputed reentrant",
    ],
)
def test_a_layer_is_trained_with_though_its_dgrad_is_not_seen(check, style):
    result, audit = check("field.py", *style.split(), "own_backward")

    assert {gemm.base_pass for gemm in audit.gemms if gemm.module == "layers.2"} == {"fprop"}
    assert exempt(result) == {("tail", HEAD)}


@pytest.mark.parametrize(
    "how", ["frozen", "detached", "detached own_backward", "in_the_loss", "in_a_checkpoint"]
)
def test_a_teacher_is_not_trained(check, how):
    _, audit = check("field.py", "teacher", *how.split())

    assert {(g.module.partition(".")[0], g.forward_only) for g in audit.gemms} == {
        ("Model#0", False),
        ("Model#1", True),
    }
    assert not any(gemm.may_train for gemm in audit.gemms)


@pytest.mark.parametrize(
    "compiled", ["teacher", "both", "both autocast", "both autocast recomputed"]
)
def test_a_compiled_teacher_gets_none_of_its_students_backward_passes(check, compiled):
    result, audit = check("taught.py", *compiled.split())

    student = {(f"student.{n}", pass_) for n in "023" for pass_ in PASSES}
    teacher = {(f"teacher.{n}", "fprop") for n in "023"}
    once = {key: count for key, count in calls(audit).items() if key[1] != "recompute"}
    assert once == dict.fromkeys(teacher | student - {("student.0", "dgrad")}, 5)
    assert exempt(result) == {(module, FORWARD_ONLY) for module, _ in teacher}
    assert not any(gemm.may_train for gemm in audit.gemms)


def test_a_teacher_that_is_recomputed_with_its_student_gets_none_of_its_dgrads(check):
    _, audit = check("taught.py", "both", "autocast", "together")

    backward = {key: count for key, count in calls(audit).items() if key[1] in PASSES[1:]}
    student = {(f"student.{n}", pass_) for n in "023" for pass_ in PASSES[1:]}
    assert backward == dict.fromkeys(student - {("student.0", "dgrad")}, 5)


def as_in_fp8(audit, but):
    """Constructed: a run on the CPU as if its kernels had been traced, and ran in FP8."""
    audit.gaps, audit.options = [], [NUMBERS_ASKED[False]]
    audit.numerics, audit.updates = [], []
    for gemm in audit.gemms:
        gemm.executed = gemm.dispatched = "bf16" if gemm.module in but else "fp8"
    return audit


@pytest.mark.parametrize(
    ("way", "code"),
    [
        *(("function", 3), ("loss", 3), ("compiled", 3), ("compiled autocast", 3)),
        *(("compiled checkpointed", 3), ("teacher", 0), ("teacher autocast", 0)),
        *(("copied", 3), ("packed", 3)),
    ],
)
def test_a_frozen_layer_whose_dgrad_may_be_hidden_does_not_pass(check, tmp_path, way, code):
    _, audit = check("frozen.py", *way.split())

    result = report_on(as_in_fp8(audit, {"frozen"}), tmp_path)

    assert ("frozen", "dgrad") not in calls(audit)
    assert (result.code, "gradients flow through frozen," in result.gaps) == (code, code == 3)
    write(tmp_path, "fp4audit.toml", '[[precision]]\nmodules = ["frozen"]\nexpect = "bf16"\n')
    assert report_on(audit, tmp_path).code == 0


_ACCUMULATES = """
from torch.utils.checkpoint import checkpoint
class Looped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.once, self.thrice = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
    def forward(self, x):
        x = checkpoint(self.once, x.requires_grad_(), use_reentrant=True)
        return self.thrice(self.thrice(self.thrice(x)))
model = Looped()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""


def test_a_layer_that_runs_several_times_is_not_told_it_is_the_first(check, tmp_path):
    job = training(tmp_path, _ACCUMULATES, each_step="step % 2 or optimizer.step()")
    audit = as_in_fp8(check(job)[1], ())
    for gemm in audit.gemms:
        gemm.backend, gemm.weight_casts = "te", gemm.calls

    once, thrice = report_on(audit, tmp_path).findings("repeated-weight-cast")

    assert {step.backward_passes for step in audit.steps if step.phase == "measured"} == {2}
    assert (once["modules"], thrice["modules"]) == (["once"], ["thrice"])
    assert "pass is_first_microbatch=True" in once["fix"]
    assert thrice["fix"].startswith("build the layers under te.quantized_model_init")
    assert thrice["message"].endswith("6 times a step")


_ATTENDS = """
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qk, self.proj = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
    def forward(self, x):
        x = self.qk(x.repeat(2, 1))
        return self.proj((x @ x.T).softmax(-1) @ x)
model = Block()
"""


def test_a_product_of_a_layers_sizes_is_not_given_to_it_in_any_step(check, tmp_path):
    """Its precision changes in the inspected step, so that step's GEMMs get rows of their own."""
    change = "torch.set_autocast_enabled('cpu', step == 11)"
    _, audit = check(training(tmp_path, _ATTENDS, each_step=change))

    forward = [g for g in audit.gemms if g.pass_ == "fprop"]
    assert {(g.module, g.dispatched, g.untraced) for g in forward} == {
        (module, *way)
        for module in ("qk", "proj", "matmul")
        for way in (("fp32", False), ("bf16", True))
    }
    assert {g.module: g.calls for g in forward if not g.untraced} == {
        "qk": 5,
        "proj": 5,
        "matmul": 10,
    }


def test_a_compiled_product_of_a_layers_sizes_is_not_given_to_it(check, tmp_path):
    """Under autocast, no GEMM reads a parameter itself."""
    compiled = "model = torch.compile(model, backend='aot_eager')"
    mixed = "Block.forward = torch.autocast('cpu', torch.bfloat16)(Block.forward)"
    _, audit = check(training(tmp_path, f"{_ATTENDS}\n{mixed}\n{compiled}"))

    forward = {g.module: g.calls for g in audit.gemms if g.pass_ == "fprop"}
    assert forward == {"qk": 5, "proj": 5, "matmul": 10}


_WGRAD_IN_BF16 = """
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T
    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return dy @ weight, (dy.T.bfloat16() @ x.bfloat16()).float()
class Linear(torch.nn.Linear):
    def forward(self, x):
        return Product.apply(x, self.weight)
block = torch.compile(torch.nn.Sequential(Linear(32, 16), Linear(16, 48)), backend="aot_eager")
model = lambda x: block(x.requires_grad_())
"""


def test_a_regions_first_layer_keeps_its_passes_apart_with_as_many_tokens_as_outputs(
    check, tmp_path
):
    _, audit = check(training(tmp_path, _WGRAD_IN_BF16))

    ways = {(gemm.pass_, gemm.dispatched) for gemm in audit.gemms}
    assert ways == {("fprop", "fp32"), ("dgrad", "fp32"), ("wgrad", "bf16")}


def test_a_compiled_frozen_trunk_keeps_its_dgrad(check):
    result, audit = check("projector.py")

    backward = {key for key in calls(audit) if key[1] in ("dgrad", "wgrad")}
    assert backward == {("trunk.0", "dgrad"), ("projector", "wgrad")}
    assert exempt(result) == set()


@pytest.mark.parametrize("weight", ["itself", "copied"])
def test_a_fused_loss_runs_the_heads_three_passes(check, weight):
    _, audit = check("field.py", "fused_loss", weight)

    assert {pass_: calls(audit)["tail", pass_] for pass_ in PASSES} == dict.fromkeys(PASSES, 10)
    assert {gemm.module for gemm in audit.gemms} == {"layers.0", "layers.2", "tail"}


def test_a_fused_loss_may_cast_the_head_in_chunks_and_recompute_it(check):
    _, audit = check("field.py", "fused_loss", "in_chunks")

    rest = (gemm for gemm in audit.gemms if not gemm.module.startswith("layers."))
    ran = {(gemm.module, gemm.pass_, gemm.forward_shape[2], gemm.calls) for gemm in rest}
    assert ran == {("tail", pass_, n, 5) for pass_ in (*PASSES, "recompute") for n in (640, 384)}
    assert "tail" not in {weight.module for weight in audit.unused_weights}


SCORES_IN_A_FUNCTION = """\
import torch
class Scored(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        scores = x @ (2 * x[:96]).T
        return x @ weight.T + scores.mean()
    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(128, 256, bias=False)
    def forward(self, x):
        return Scored.apply(x, self.proj.weight)
model = torch.nn.Sequential(Block())
while True:
    model(torch.randn(160, 128, requires_grad=True)).square().mean().backward()
"""


def test_a_product_that_only_fits_a_functions_weight_is_not_its_layers(check, tmp_path):
    _, audit = check(write(tmp_path, "train.py", SCORES_IN_A_FUNCTION))

    forward = {(gemm.module, gemm.n) for gemm in audit.gemms if gemm.pass_ == "fprop"}
    assert forward == {("0.proj", 256), ("0.matmul", 96)}


@pytest.mark.parametrize(
    ("style", "steps", "state"),
    [
        ("no_signal", (3, 12), "alive"),
        ("no_signal", (8, 12), "alive"),
        ("no_signal", (10, 11), "alive"),
        ("no_signal", range(6, 13), "zero"),
        ("no_signal", range(10, 13), "zero"),
        ("no_signal_short", (8,), "alive"),
        ("clears_itself", (), "alive"),
        ("no_signal_short", range(1, 11), "zero"),
    ],
)
def test_gradients_are_zero_only_if_they_stay_so(check, style, steps, state):
    _, audit = check("field.py", style, *steps)

    assert {layer.gradient for layer in audit.layers} == {state}


@pytest.mark.parametrize("case", ["in_its_node", "deferred", "deferred_past_its_like"])
def test_apex_wgrad_belongs_to_the_tied_head(check, case):
    result, audit = check("stand_ins/as_megatron.py", case, options=())

    head = {g.pass_: (g.calls, g.forward_shape) for g in audit.gemms if g.module == "output_layer"}
    assert head == dict.fromkeys(PASSES, (5, (48, 64, 320)))
    assert exempt(result) - {("side", HEAD)} == {("output_layer", HEAD)}


@pytest.mark.parametrize(
    ("case", "requested"),
    [
        ("mtp_fp4", {"fc1": "nvfp4", "fc2": "nvfp4", "mtp.0": "bf16"}),
        ("mtp_fp8", {"fc1": "fp8", "fc2": "fp8", "mtp.0": "fp8"}),
        ("mtp_new", {"fc1": "nvfp4", "fc2": "nvfp4", "mtp.0": "nvfp4"}),
        ("mtp_kept", {"fc1": "nvfp4", "fc2": "nvfp4", "mtp.0": "bf16"}),
        ("custom", {"fc1": "fp8", "fc2": "fp8", "mtp.0": "bf16"}),
        ("file_only", {"fc1": "mxfp8", "fc2": "bf16", "mtp.0": "bf16"}),
    ],
)
def test_megatrons_intent(check, case, requested):
    result, _ = check("stand_ins/as_megatron.py", case, options=())

    inner = [gemm for gemm in result.json["gemms"] if gemm["module"] != "output_layer"]
    assert {gemm["module"]: gemm["requested"] for gemm in inner} == requested


@pytest.mark.parametrize(
    ("argument", "requested"),
    [
        ("train.train_iters=100", None),
        ("model.fp8=null", None),
        ("model.fp8=hybrid", "fp8"),
        ("mixed_precision.fp4_recipe=nvfp4", "nvfp4"),
    ],
)
def test_bridges_default_recipe_asks_for_nothing(check, argument, requested):
    result, _ = check("stand_ins/as_bridge.py", argument, options=())

    assert {gemm["requested"] for gemm in result.json["gemms"]} == {requested}


@pytest.mark.parametrize("fails", [False, True])
def test_bridge_is_silent_only_about_the_probes_own_ending(check, fails):
    result, _ = check("stand_ins/as_bridge.py", "fail" if fails else "train", options=())

    assert ("FAILED" in result.stderr, "ABORTED" in result.stderr) == (fails, fails)


@pytest.mark.parametrize(("path", "wgrad"), [("mla", "fp32"), ("addmm", "mxfp8")])
def test_fused_paths_belong_to_their_layers(check, path, wgrad):
    _, audit = check("stand_ins/as_fused_paths.py", path)

    rows = {(g.module, g.pass_, g.forward_shape, g.dispatched, g.calls) for g in audit.gemms}
    assert rows == {
        (f"{block}.linear_q_up_proj", pass_, (32, 64, 96), wgrad if pass_ == "wgrad" else "fp32", 5)
        for block in "01"
        for pass_ in PASSES
    }


@pytest.mark.parametrize(
    "job",
    [
        *(("stand_ins/as_last_stage.py", x) for x in ("b0 b1", "f0 f1 b0 b1", "f1 b0 f0 f1 b1")),
        ("split_loss.py",),
    ],
)
def test_the_loss_of_a_last_stage_or_of_a_tensor_parallel_rank(check, job):
    result, audit = check(*job)

    printed = map(float, re.findall(r"^loss (\S+)", result.stderr, re.M))
    assert [step.loss for step in audit.steps] == list(printed)
    assert len(audit.steps) == 12


def test_a_pipelines_search_for_its_shapes_adds_no_loss(check):
    result, audit = check("language_model.py", "pipelined")

    assert [step.loss for step in audit.steps] == [float(re.search("loss (.*)", result.stderr)[1])]


def test_torchtitans_tail_is_meant_and_its_chunked_loss_counts_once(check):
    result, audit = check("stand_ins/as_torchtitan.py", options=())

    blocks = {g["module"]: g["requested"] for g in result.json["gemms"] if "layers" in g["module"]}
    assert blocks == {"layers.0.0": "nvfp4", "layers.1.0": "nvfp4", "layers.2.0": "bf16"}
    assert [layer.module for layer in audit.layers if layer.converted] == ["layers.0.0"]
    printed = map(float, re.findall(r"^loss (\S+)", result.stderr, re.M))
    assert [step.loss for step in audit.steps] == list(printed)


@pytest.mark.parametrize(
    ("instruction", "precision"),
    [
        ("wgmma.mma_async.sync.aligned.m64n128k32.f32.e5m2.e4m3 {%r1}", "fp8"),
        ("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%r1}", "bf16"),
        ("mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8.s8.s32 {%r1}", "int8"),
        ("tcgen05.mma.cta_group::1.kind::f16 [%r1]", "fp16"),
        ("tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale.scale_vec::1X [%r1]", "mxfp8"),
        ("tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.scale_vec::4X [%r1]", "nvfp4"),
        ("tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.scale_vec::2X [%r1]", "mxfp4"),
        ("mma.sync.aligned.f32.e4m3.e4m3.f32 a; mma.sync.aligned.f32.f16.f16.f32 b", "mixed"),
        ("cvt.rn.satfinite.e4m3x2.f32 %rs1, %f1, %f2", None),
    ],
)
def test_a_triton_kernel_is_read_from_constructed_instructions(instruction, precision):
    from fp4audit.probe.backends.triton import precision_of

    assert precision_of(instruction, source="") == precision


def test_a_scripted_model_keeps_its_layers(check):
    _, audit = check("field.py", "scripted")

    # The first layer's input needs no gradient.
    wanted = {(module, pass_): 5 for module in "02" for pass_ in PASSES}
    assert calls(audit) == Counter(wanted) - Counter({("0", "dgrad"): 5})


PADDED = """
import torch
from torch.nn.functional import pad

class Padded(torch.nn.Linear):
    def forward(self, x):  # constructed: what Inductor does on a GPU where that is faster
        return (pad(x, (0, 4)) @ pad(self.weight, (0, 4, 0, 4)).T)[:, :12]

model = torch.nn.Sequential(torch.nn.Linear(32, 12), Padded(12, 12, bias=False))
compiled, optimizer = torch.compile(model, backend="aot_eager"), torch.optim.SGD(model.parameters())
for _ in range(12):
    compiled(torch.randn(64, 32)).sum().backward()
    optimizer.step()
"""


def test_a_gemm_that_the_compiler_pads_keeps_its_layer(tmp_path):
    (tmp_path / "job.py").write_text(PADDED)

    result = fp4audit("check", "--profiler", "torch", "--format", "json", "job.py", cwd=tmp_path)

    passes = {(gemm["module"], gemm["pass"]) for gemm in result.json["gemms"]}
    assert passes == {
        ("0", "fprop"),
        ("0", "wgrad"),
        ("1", "fprop"),
        ("1", "dgrad"),
        ("1", "wgrad"),
    }
