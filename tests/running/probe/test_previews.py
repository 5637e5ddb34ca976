"""`preview` on real jobs, on the CPU."""

import runpy
import shlex
from textwrap import dedent

import pytest
from scripts import CHECK, torchrun, write
from support import JOBS, fp4audit, needs_torch

pytestmark = needs_torch
MODEL = JOBS / "language_model.py"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def preview(folder, *arguments, env=None):
    result = fp4audit(
        "preview", "--format", "json", *arguments, cwd=folder, env=NO_GPU | (env or {})
    )
    assert "Traceback" not in result.stderr or result.code == 3
    return result


def layers(result):
    return {layer["module"]: layer for layer in result.json["layers"]}


def impacts(result):
    return {name: layer["impact"] for name, layer in layers(result).items()}


@pytest.fixture(scope="module")
def once(tmp_path_factory):
    return preview(tmp_path_factory.mktemp("once"), "--keep", 40, MODEL, "never_stepped")


def test_impact_is_the_divergence_of_the_output(once):
    import torch

    from fp4audit.probe.numerics.emulation import RECIPES, quantize

    def in_nvfp4(layer, inputs, _output):
        pairs = zip((inputs[0], layer.weight), RECIPES["nvfp4"]["fprop"], strict=True)
        return torch.nn.functional.linear(*(quantize(*x).dequantize() for x in pairs), layer.bias)

    model, tokens, _ = runpy.run_path(str(MODEL))["model_and_batch"]()
    truth = {}
    with torch.no_grad():
        exact = model(tokens).log_softmax(-1)
        for name in impacts(once):
            with model.get_submodule(name).register_forward_hook(in_nvfp4):
                changes = exact - model(tokens).log_softmax(-1)
            truth[name] = float((exact.exp() * changes).sum(-1).mean())

    assert (once.code, once.json["impact_unit"], once.json["warnings"]) == (0, "nats", [])
    assert len(truth) == 7
    assert impacts(once) == pytest.approx(truth, rel=0.2)


def test_the_choice_fits_the_budget_and_leaves_out_the_head(once):
    head, ranked = layers(once)["lm_head"], list(layers(once))

    assert (head["keep_high"], head["by_design"]) == (True, "output head")
    assert set(once.json["kept"]["modules"]) == set(ranked[:2])
    assert once.json["kept"]["work_share"] == pytest.approx(1 / 3)
    assert once.json["last_blocks"]["modules"] == ["layers.2.0", "layers.2.2"]


@pytest.mark.parametrize("optimizer", ["unfused", "fused"])
def test_accumulation_and_a_loss_scale_change_no_impact(once, tmp_path, optimizer):
    result = preview(tmp_path, MODEL, "scaled", optimizer)

    assert result.code == 0
    assert impacts(result) == pytest.approx(impacts(once), rel=0.05)
    assert "step 1" in result.stderr
    assert "step 2" not in result.stderr


def test_a_pipelines_search_for_its_shapes_is_no_training(once, tmp_path):
    result = preview(tmp_path, MODEL, "pipelined")

    assert impacts(result) == pytest.approx(impacts(once), rel=0.05)
    assert layers(result)["lm_head"]["flops"] == layers(once)["lm_head"]["flops"]


def test_a_token_counts_once_however_many_experts_see_it(tmp_path):
    script = """
        import torch
        model = torch.nn.ModuleDict({"dense": torch.nn.Linear(64, 64), "moe": torch.nn.Module()})
        model.moe.experts = torch.nn.Parameter(torch.randn(4, 64, 64))
        model.forward = lambda x: torch.bmm(model.dense(x).expand(4, -1, -1), model.moe.experts)
        model(torch.randn(256, 64)).square().mean().backward()
    """
    result = preview(tmp_path, write(tmp_path, "train.py", dedent(script)))

    assert layers(result)["moe"]["flops"] == 4 * layers(result)["dense"]["flops"]
    assert result.json["tokens"] == 256


def test_a_function_may_do_what_it_likes_with_its_input(tmp_path):
    twins, line = (JOBS / "twins.py").read_text(), "        return in_fp8(x, weight.T)"
    scaling = write(tmp_path, "scaling.py", twins.replace(line, f"        x = 2 * x\n{line} / 2"))

    found = layers(preview(tmp_path, scaling))

    assert found["fp8"]["impact"] == pytest.approx(found["plain"]["impact"], rel=1e-3)


def test_a_saved_preview_is_shown_again_and_is_no_pass(tmp_path):
    first = preview(tmp_path, "--recipe", "fp8", "--save", "p.fp4audit", MODEL, "never_stepped")

    again = preview(tmp_path, "p.fp4audit")
    more = preview(tmp_path, "--keep", 100, "p.fp4audit")
    other = preview(tmp_path, "--recipe", "nvfp4", "p.fp4audit")
    judged = fp4audit("report", "--format", "json", "p.fp4audit", cwd=tmp_path)

    assert (again.code, again.json) == (0, first.json)
    assert len(more.json["kept"]["modules"]) == 6 > len(first.json["kept"]["modules"])
    assert (other.code, "a preview of fp8" in other.json["error"]) == (2, True)
    assert (judged.code, judged.gaps.startswith("This is a preview")) == (3, True)


def test_ranks_add_up(once, tmp_path):
    result = preview(
        tmp_path, "--", *shlex.split(torchrun("--nproc-per-node 2")), MODEL, "on_two_ranks"
    )

    assert result.code == 0
    assert impacts(result) == pytest.approx(impacts(once), rel=0.05)
    assert layers(result)["lm_head"]["flops"] == layers(once)["lm_head"]["flops"]


def test_every_way_to_one_product_has_its_impact(tmp_path):
    result = preview(tmp_path, JOBS / "twins.py")
    found, plain = layers(result), layers(result)["plain"]
    calls = dict.fromkeys(found.keys() - {"teacher"}, 1) | {"shared": 2, "long": 40, "often": 40}

    assert (result.code, result.json["impact_unit"], len(found)) == (0, "relative", 16)
    assert result.json["fresh_weights"]
    assert "freshly initialised" in result.json["warnings"][0]
    assert {name: found[name]["impact"] / plain["impact"] for name in calls} == pytest.approx(
        calls, rel=1e-3
    )
    gaussian = {"fprop": 0.146, "dgrad": 0.177, "wgrad": 0.167}
    assert plain["errors"] == pytest.approx(gaussian, rel=0.03)
    assert found["fp8"]["errors"] == pytest.approx(plain["errors"], rel=1e-3)
    assert list(found["frozen"]["errors"]) == ["fprop", "dgrad"]
    assert found["shared"]["flops"] == 2 * found["reentrant.inner"]["flops"] == 12 * 256**3
    assert "no backward pass follows" in found["teacher"]["by_design"]


@pytest.mark.parametrize(("recipe", "dgrad"), [("mxfp8", 0.038), ("fp8", 0.059)])
def test_other_recipes(tmp_path, recipe, dgrad):
    found = layers(preview(tmp_path, "--recipe", recipe, JOBS / "twins.py"))

    for name in ("plain", "fp8"):
        expected = {"fprop": 0.038, "dgrad": dgrad, "wgrad": dgrad}
        assert found[name]["errors"] == pytest.approx(expected, rel=0.03)


def test_check_knows_the_layers_and_reads_the_map(tmp_path):
    zoo = JOBS / "zoo.py"
    result = preview(tmp_path, "-o", "keep.toml", zoo)
    checked = fp4audit(*CHECK, "--config", "keep.toml", zoo, cwd=tmp_path, env=NO_GPU)
    requested = {gemm["module"]: gemm["requested"] for gemm in checked.json["gemms"]}

    def first_loss(run):
        return next(line for line in run.stderr.splitlines() if line.startswith("loss"))

    assert first_loss(result) == first_loss(checked)
    assert result.json["kept"]["modules"]
    assert {name: requested[name] for name in layers(result)} == {
        name: None if layer["by_design"] else "bf16" if layer["keep_high"] else "nvfp4"
        for name, layer in layers(result).items()
    }
    compiled = {name for name, layer in layers(result).items() if layer["unjudged"] == "compiled"}
    assert (result.code, compiled) == (3, {"blocks.3.0", "blocks.3.2"})
    assert "TORCHDYNAMO_DISABLE=1" in result.gaps
    assert "INCOMPLETE" in (tmp_path / "keep.toml").read_text()


def test_the_advice_for_compiled_layers_works(tmp_path):
    result = preview(tmp_path, JOBS / "zoo.py", env={"TORCHDYNAMO_DISABLE": "1"})

    assert result.code == 0
    assert layers(result)["blocks.3.0"]["impact"] > 0
    # Its head has a mean square for a loss.
    assert result.json["impact_unit"] == "relative"


def test_megatrons_file_numbers_blocks_within_their_stage(tmp_path):
    job = JOBS / "stand_ins" / "as_megatron_stage.py"
    result = preview(tmp_path, "--keep", 100, "-o", "keep.yaml", job)

    assert result.json["kept"]["modules"] == ["decoder.layers.8.linear_fc1"]
    assert 'pattern: "decoder.layers.0.linear_fc1"' in (tmp_path / "keep.yaml").read_text()


@pytest.mark.parametrize(
    ("ending", "told"),
    [
        ("model(x)", "no backward GEMM followed"),
        ("model(x / 0).sum().backward()", "not finite"),
        ("(model(x) * 0).sum().backward()", "gradients were zero"),
        ("model(x); raise ValueError('no data')", "ValueError: no data"),
        ("x.requires_grad_().sum().backward()", "no linear layer"),
        ("torch.nn.Linear(128, 4)(x).sum().backward()", "the size that you will train"),
    ],
)
def test_a_step_that_shows_nothing_gives_no_choice(tmp_path, ending, told):
    start = "import torch; model, x = torch.nn.Linear(128, 128), torch.randn(64, 128)"
    write(tmp_path, "keep.toml", "# Written by `fp4audit preview` earlier")
    result = preview(tmp_path, "-o", "keep.toml", write(tmp_path, "train.py", f"{start}\n{ending}"))

    assert (result.code, result.json["complete"], result.json["impact"]) == (3, False, None)
    assert told in result.gaps
    assert (tmp_path / "keep.toml").read_text().endswith("earlier")
    assert "nothing was written to keep.toml" in result.stderr


def test_an_activation_in_a_freed_weights_memory_is_no_weight(tmp_path):
    """As under FSDP, where it is up to the allocator."""
    script = """
        import torch
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)
            def forward(self, x):
                x = self.first(x @ torch.randn(128, 128))
                freed = self.first.weight.data
                self.first.weight.data = freed.clone()
                return self.second(x @ freed)
        Model()(torch.randn(64, 128)).square().mean().backward()
    """
    found = layers(preview(tmp_path, write(tmp_path, "train.py", dedent(script))))

    assert found["first"]["flops"] == found["second"]["flops"]


def test_a_model_whose_impacts_are_all_zero_is_not_ranked(tmp_path):
    script = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256, False))
        torch.nn.init.zeros_(model[1].weight)
        tokens = torch.randn(256, 256)
        (tokens + model(tokens)).square().mean().backward()
    """
    result = preview(tmp_path, "-o", "keep.toml", write(tmp_path, "train.py", dedent(script)))

    assert (result.code, (tmp_path / "keep.toml").exists()) == (3, False)
    assert "Every layer's impact is zero" in result.gaps


def test_bionemos_list_makes_the_choice_one_of_whole_blocks(tmp_path):
    result = preview(tmp_path, "--keep", 40, "-o", "keep.overrides", MODEL, "never_stepped")

    (block,) = {int(name.split(".")[1]) for name in result.json["kept"]["modules"]}
    low = ",".join(str(number + 1) for number in range(3) if number != block)
    assert (tmp_path / "keep.overrides").read_text().splitlines()[-1] == f"fp4_layers=[{low}]"
