"""`bench --shapes-only`: from flags, configs, lists and audits to GEMMs."""

import json
import subprocess
import sys

import pytest
from support import RECORDINGS, ROOT, fp4audit

CONFIGS = ROOT / "tests" / "data" / "configs"
MODEL = ("--hidden-size", 4096, "--intermediate-size", 16384, "--num-attention-heads", 32)
TOKENS = ("--micro-batch-size", 31, "--sequence-length", 512)


def derive(*arguments):
    result = fp4audit("bench", "--shapes-only", "--format", "json", *arguments)
    assert result.code == 0, result.stderr
    return result.json


def sizes(document, pass_="fprop"):
    return {g["name"]: (g["m"], g["k"], g["n"]) for g in document["gemms"] if g["pass"] == pass_}


def test_flags_give_three_passes_of_four_layers():
    document = derive(*MODEL, *TOKENS, "--num-hidden-layers", 24)
    assert sizes(document) == {
        "QKV": (15872, 4096, 12288),
        "attention output": (15872, 4096, 4096),
        "MLP up": (15872, 4096, 16384),
        "MLP down": (15872, 16384, 4096),
    }
    assert sizes(document, "dgrad")["QKV"] == (15872, 12288, 4096)
    assert sizes(document, "wgrad")["QKV"] == (4096, 15872, 12288)
    assert [gemm["calls"] for gemm in document["gemms"]] == [24] * 12
    assert not any(shape["cautions"] for shape in document["shapes"])


def test_underscores_mean_the_same():
    spelled = ("--hidden_size", 4096, "--intermediate_size=16384", "--num_attention_heads", 32)
    tokens = ("--micro_batch_size", 31, "--sequence_length", 512)
    assert derive(*spelled, *tokens) == derive(*MODEL, *TOKENS)


@pytest.mark.parametrize(
    ("ways", "qkv", "output"), [(1, 6144, 4096), (4, 1536, 1024), (16, 256 + 2 * 128, 256)]
)
def test_tensor_parallelism_shards_heads_and_copies_the_last_key(ways, qkv, output):
    found = sizes(derive(CONFIGS / "llama.json", "--tensor-parallel-size", ways))
    assert found == {
        "QKV": (4096, 4096, qkv),
        "attention output": (4096, output, 4096),
        "MLP up": (4096, 4096, 2 * 14336 // ways),
        "MLP down": (4096, 14336 // ways, 4096),
    }


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gpt2", {"QKV": (768, 2304), "MLP up": (768, 3072)}),
        ("chatglm", {"QKV": (4096, (32 + 2 * 2) * 128), "MLP up": (4096, 2 * 13696)}),
        ("ernie_moe", {"experts up": (2560, 2 * 1536), "shared expert down": (2 * 1536, 2560)}),
        ("gemma3", {"attention output": (4096, 5376), "MLP up": (5376, 43008)}),
        ("deepseek_v3", {"Q up": (1536, 24576), "KV down": (7168, 576), "KV up": (512, 32768)}),
    ],
)
def test_model_families(family, expected):
    found = sizes(derive(CONFIGS / f"{family}.json"))
    assert {name: found[name][1:] for name in expected} == expected


def test_experts_are_grouped_and_dense_layers_counted_apart():
    document = derive(CONFIGS / "deepseek_v3.json", "--expert-parallel-size", 32)
    gemms = {g["name"]: g for g in document["gemms"] if g["pass"] == "fprop"}
    experts = gemms["experts up"]
    assert [experts[key] for key in ("m", "k", "n", "groups")] == [8 * 4096, 7168, 4096, 8]
    assert [gemms[f"{n} up"]["calls"] for n in ("MLP", "experts", "shared expert")] == [3, 58, 58]


def forward_gemms(*arguments):
    gemms = (gemm for gemm in derive(*arguments)["gemms"] if gemm["pass"] == "fprop")
    return {gemm["name"]: (gemm["k"], gemm["n"], gemm["calls"]) for gemm in gemms}


def test_ernie_routes_each_token_to_six_of_its_experts():
    document = derive(CONFIGS / "ernie_moe.json")
    experts = next(gemm for gemm in document["gemms"] if gemm["name"] == "experts up")
    assert [experts[key] for key in ("m", "groups", "calls")] == [6 * 4096, 64, 27]


def test_each_layer_of_nemotron_h_is_of_one_kind(tmp_path):
    expected = {
        "Mamba in": (2688, 10304, 23),
        "Mamba out": (4096, 2688, 23),
        "QKV": (2688, 4608, 6),
        "attention output": (4096, 2688, 6),
        "experts up": (2688, 1856, 23),
        "experts down": (1856, 2688, 23),
        "shared expert up": (2688, 3712, 23),
        "shared expert down": (3712, 2688, 23),
    }
    assert forward_gemms(CONFIGS / "nemotron_h.json") == expected

    kinds = ["mamba", "mlp", "mamba"]
    listed = changed(tmp_path, "nemotron_h", hybrid_override_pattern=None, layers_block_type=kinds)
    assert forward_gemms(listed, "--tensor-parallel-size", 2) == {
        "Mamba in": (2688, 5152, 2),
        "Mamba out": (2048, 2688, 2),
        "MLP up": (2688, 928, 1),
        "MLP down": (928, 2688, 1),
    }


def changed(folder, family, **keys):
    config = json.loads((CONFIGS / f"{family}.json").read_text()) | keys
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("nemotron_h", {"moe_latent_size": 1024}),
        ("deepseek_v3", {"num_nextn_predict_layers": 1}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("gemma3", {"vision_config": {"hidden_size": 1152}}),
        ("llama", {"attn_output_gate": True}),
        ("llama", {"num_routed_experts": 16}),
        ("llama", {"new_decoder_architecture": True, "num_kv_heads_per_layer": [8, 4]}),
        ("llama", {"add_cross_attention": True}),
        ("llama", {"n_shared_experts": 2}),
        ("mixtral", {"num_experts_per_tok": None, "router_top_k": 2}),
    ],
)
def test_a_key_that_may_change_the_gemms_is_read_or_named(tmp_path, family, keys):
    notes = " ".join(derive(changed(tmp_path, family, **keys))["notes"])
    assert list(keys)[-1] in notes


@pytest.mark.parametrize("family", ["llama", "mixtral", "chatglm", "ernie_moe", "nemotron_h"])
def test_keys_that_change_no_gemm_draw_no_note(tmp_path, family):
    harmless = {"mlp_bias": True, "vocab_size": 9, "router_aux_loss_coef": 0.1, "sliding_window": 8}
    harmless |= {"moe_latent_size": None, "num_nextn_predict_layers": 0, "max_window_layers": 28}
    notes = derive(changed(tmp_path, family, **harmless), *TOKENS)["notes"]
    assert [note for note in notes if not note.startswith("Experts get equal")] == []


def test_flags_describe_the_same_experts_as_a_config():
    flags = (
        *("--hidden-size", 4096, "--intermediate-size", 14336, "--num-hidden-layers", 32),
        *("--num-attention-heads", 32, "--num-key-value-heads", 8, "--gated-mlp"),
        *("--num-experts", 8, "--experts-per-token", 2),
    )
    assert derive(*flags)["gemms"] == derive(CONFIGS / "mixtral.json")["gemms"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_models_folder_saved_on_windows(tmp_path, encoding):
    text = (CONFIGS / "llama.json").read_text().replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert sizes(derive(tmp_path, "--no-gated-mlp"))["MLP up"] == (4096, 4096, 14336)


def test_misaligned_dimensions_are_flagged_with_their_padding():
    raising, slow = derive("--shapes", "4096x4100x4096,4112x4096x4096")["shapes"]
    refused = {recipe for c in raising["cautions"] if c["raises"] for recipe in c["recipes"]}
    assert refused == {"delayed", "current", "block", "mxfp8", "nvfp4"}
    assert "pad 4100 inputs to 4112" in raising["cautions"][0]["message"]
    assert [c["recipes"] for c in slow["cautions"] if c["raises"]] == [["mxfp8"]]
    text = fp4audit("bench", "--shapes-only", "--shapes", "4112x4096x4096").text
    assert "NVFP4: the Hadamard transform is not fused with the cast; pad 4112 tokens" in text


def test_an_audit_gives_the_jobs_own_shapes():
    shapes = derive(RECORDINGS / "recompute.fp4audit")["shapes"]
    *layers, head = shapes
    assert len(layers) == 4
    assert all(shape["calls"] == {"fprop": 8, "dgrad": 4, "wgrad": 4} for shape in layers)
    assert (head["name"], head["outputs"], head["kept_high"]) == ("lm_head", 8192, "output head")


@pytest.mark.parametrize("name", ["step/wide_bf16.fp4audit.xz", "rehearsal/fake_backend.tar.xz"])
def test_a_packed_audit_or_run_gives_the_shapes_of_its_audit(tmp_path, name):
    packed = ROOT / "tests" / "data" / name
    fp4audit("report", "--save", tmp_path / "plain.fp4audit", packed)

    assert sizes(derive(packed)) == sizes(derive(tmp_path / "plain.fp4audit")) != {}


def test_an_audit_keeps_experts_together():
    gemms = derive(RECORDINGS / "moe.fp4audit")["gemms"]
    assert {gemm["name"][-2:] for gemm in gemms if gemm["groups"] == 8} == {"up", "wn"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "give a config.json, an audit"),
        (("--hidden-size", 4096), "give --intermediate-size"),
        (("--hidden-size", 0), "not a whole number"),
        ((*MODEL[:4], "--num-attention-heads", 30), "4096, is not a multiple of the number of"),
        ((*MODEL, "--num-key-value-heads", 5), "number of key-value heads, 5"),
        ((*MODEL, "--tensor-parallel-size", 3), "--tensor-parallel-size, 3"),
        ((*MODEL, "--experts-per-token", 2), "give --num-experts"),
        ((*MODEL, "--total-steps", 9), "needs the audit of a BF16 run"),
        ((*MODEL, "--gpus", 8), "need --total-steps"),
        ((*MODEL, "-o", "out.csv"), "the suffix chooses the format"),
        (("--shapes", "12x13"), "write MxKxN"),
        (("--shapes", "100x64x64/8"), "8 experts cannot share 100 tokens"),
        (("--shapes", "64x64x64", *TOKENS), "does not go with --shapes"),
        ((RECORDINGS / "moe.fp4audit", *TOKENS), "does not go with an audit"),
        ((RECORDINGS / "nvfp4_crashes_on_hopper.fp4audit",), "no linear layer"),
        (("missing.json",), "missing.json: No such file"),
    ],
)
def test_wrong_usage_names_its_cause(arguments, cause):
    result = fp4audit("bench", "--shapes-only", *arguments)
    assert result.code == 2
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"hidden_size": 4096,', "nor valid JSON"),
        ("[]", "no JSON object"),
        ('{"lr": 0.1}', "it has no hidden_size"),
        (json.dumps({"hidden_size": 64, "intermediate_size": [1, 2]}), "intermediate_size must be"),
        (json.dumps({"d_model": 64, "is_encoder_decoder": True}), "encoder-decoder"),
    ],
)
def test_a_bad_config_names_its_cause(tmp_path, content, cause):
    (tmp_path / "config.json").write_text(content)
    result = fp4audit("bench", "--shapes-only", tmp_path / "config.json")
    assert result.code == 2
    assert "config.json: " in result.stderr and cause in result.stderr


def test_timing_without_a_gpu_says_what_works(tmp_path):
    result = fp4audit("bench", *MODEL, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.code == 2
    assert "--shapes-only" in result.stderr
    assert not list(tmp_path.iterdir())


def test_shapes_need_no_torch():
    code = (
        "import sys; from fp4audit.cli import main;"
        "main(['bench', '--shapes', '64x64x64', '--shapes-only'], standalone_mode=False);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
