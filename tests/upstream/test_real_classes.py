"""What the probe reads from the frameworks' own classes, on the CPU. Each job has limits."""

import re

import pytest
from installed import JOBS, needs
from support import fp4audit
from watching import report, watch

needs_bridge, needs_titan = needs("megatron-bridge", "0.8"), needs("torchtitan", "0.4")


def check(folder, job, *arguments):
    options = ("--profiler", "torch", "--format", "json", "--no-numerics", "--steps", "1")
    result = fp4audit("check", *options, JOBS / job, *arguments, cwd=folder, env={})
    assert "observed" not in result.gaps and "cannot read" not in result.gaps
    return result


def requested(result, pattern):
    gemms = (gemm for gemm in result.json["gemms"] if gemm["module"] and not gemm["exempt"])
    return {gemm["requested"] for gemm in gemms if re.search(pattern, gemm["module"])}


@needs_bridge
@pytest.mark.parametrize(
    ("arguments", "decoder", "mtp"),
    [
        ("bf16_with_nvfp4_mixed", "nvfp4", "nvfp4"),
        ("bf16_with_nvfp4_mixed model.keep_mtp_in_bf16=true", "nvfp4", "bf16"),
        ("bf16_with_mxfp8_mixed model.keep_mtp_in_bf16=true", "mxfp8", "bf16"),
        ("bf16_mixed", None, None),
        ("bf16_mixed model.fp4=e2m1", "nvfp4", "nvfp4"),
    ],
)
def test_bridges_intent_and_ending(tmp_path, arguments, decoder, mtp):
    result = check(tmp_path, "bridge_job.py", *arguments.split())

    assert requested(result, r"^decoder.*linear_") == {decoder}
    assert requested(result, r"^mtp.*(linear_|eh_proj)") == {mtp}
    assert not re.search("Pretrain failed|ABORTED|Traceback.*\n.*bridge_job", result.stderr)
    assert "crashed" not in result.gaps


@needs_bridge
def test_bridge_still_reports_a_real_failure(tmp_path):
    result = check(tmp_path, "bridge_job.py", "bf16_mixed", "train.fail_at=3")

    assert "Pretrain failed" in result.stderr and "ABORTED" in result.stderr
    assert "a fault of the job's own" in result.gaps


@needs_bridge
def test_a_campaign_has_bridges_steps_and_request(tmp_path):
    overrides = ("train.resumes_at=5000", "train.train_iters=13")

    watched = watch(tmp_path, JOBS / "bridge_job.py", "bf16_with_nvfp4_mixed", *overrides)
    result = report(tmp_path)

    (finding,) = result.findings("precision-fallback")
    assert (watched.code, finding["step"], result.json["requested"]) == (0, 5001, "nvfp4")
    assert (result.json["campaign"]["last_step"], result.json["gaps"]) == (5013, [])


@needs_bridge
def test_a_previews_choice_is_loaded_as_its_comment_says(tmp_path):
    job = (JOBS / "bridge_job.py", "bf16_mixed")

    fp4audit("preview", "--keep", "30", "-o", "keep.yaml", *job, cwd=tmp_path, env={})
    result = check(tmp_path, "bridge_job.py", "bf16_with_nvfp4_mixed", "model.quant_recipe=keep")

    choice = (tmp_path / "keep.yaml").read_text()
    assert "mixed_precision.fp4=e2m1" in choice and "cfg.model.quant_recipe =" in choice
    kept = re.findall(r'pattern: "(.*)"', choice)
    assert kept and set(re.findall(r"^matched (.*)", result.stderr, re.M)) == set(kept)


@needs_titan
def test_torchtitans_mixed_recipe_with_a_tail(tmp_path):
    recipe = "deepseek_v3_debugmodel_nvfp4_ffn_mxfp8_attn"

    result = check(tmp_path, "titan_job.py", "deepseek_v3", recipe, "0.15")

    assert requested(result, r"attention\.w[qo]") == {"mxfp8"}
    assert requested(result, r"layers\.[0-4]\.feed_forward.*\.w(13|2)") == {"nvfp4"}
    assert requested(result, r"layers\.5\.feed_forward.*\.w(13|2)") == {"bf16"}
    assert requested(result, r"wkv_[ab]") == {"bf16"}
    assert result.findings("ignored-setting") == []


@needs_titan
def test_torchtitans_single_converter_with_a_tail(tmp_path):
    recipe = "llama3_debugmodel_first_85_pct_layers_nvfp4"

    result = check(tmp_path, "titan_job.py", "llama3", recipe)

    assert requested(result, r"layers\.[0-4]\.") == {"nvfp4"}
    assert requested(result, r"layers\.5\.") == {"bf16"}


@needs_titan
def test_a_users_own_fqns_exempt_nothing(tmp_path):
    result = check(tmp_path, "titan_job.py", "llama3", "mistyped")

    assert requested(result, "feed_forward") == {"mxfp8"}
    assert requested(result, "attention") == {"nvfp4"}
    (finding,) = result.findings("ignored-setting")
    assert '"feedforward" in the fqns of NVFP4LinearConverter' in finding["message"]
    assert finding["fix"] == "mend the fqns, or remove the converter"
