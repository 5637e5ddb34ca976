"""What a trace's labels put in a block is no output head. All of these traces are constructed."""

import pytest
from traces import BF16, FP8, ConstructedKineto, report

BLOCKS = range(80)
BFLOAT, E4M3 = "c10::BFloat16", "c10::Float8_e4m3fn"


def judged(folder, kernels, *options):
    """Each of `kernels` is its labels from the outermost, its name and its microseconds."""
    trace = ConstructedKineto()
    for labels, name, duration in kernels:
        trace.kernel(name, duration, inside=labels)
    return report("--expect", "fp8", *options, trace.save(folder))


def blocks(label="layers.{}", high=()):
    return [([label.format(n)], *((BF16, 180) if n in high else (FP8, 90))) for n in BLOCKS]


@pytest.mark.parametrize(
    "label",
    [
        "layers.{}",
        "model.decoder.layers.{}.mlp.fc1",
        "transformer.h.{}",
        "block{}_fwd",
        "Layer {}",
        "blocks[{}]",
        "decoder/layer_{}/mlp",
        "body.{}.attn",
        "nn.Module: LlamaDecoderLayer_{}",
    ],
)
@pytest.mark.parametrize("high", [(40, 41, 42), (79,)], ids=["middle", "last"])
def test_blocks_in_bf16_do_not_pass(label, high, tmp_path):
    result = judged(tmp_path, blocks(label, high))

    assert result.code == 3
    assert "no output head" in result.gaps and str(high[0]) in result.gaps


def test_the_allowance_that_is_offered_passes(tmp_path):
    kernels = [*blocks(high=(0, 79)), (["lm_head"], BF16, 200)]

    assert "`--allow-high-precision 4`" in judged(tmp_path, kernels).gaps
    assert judged(tmp_path, kernels, "--allow-high-precision", 4).code == 0


def each_block(*labels, duration=2, among=BLOCKS):
    return [([f"layers.{n}", *labels], BF16, duration) for n in among]


FAULTS = {
    "one pass of one block": [*blocks(), *each_block(among=[7])],
    "one layer of every block": [*blocks(), *each_block("attn", "k_proj")],
    "more of every block than a router is": [*blocks(), *each_block(duration=8)],
    "one gate of a gated MLP": blocks("layers.{}.mlp.gate", high=[7]),
    "one of many that have no block's name": blocks("mixer_{}", high=[7]),
    "one layer in a numbered container": [
        *blocks("TransformerBlock_0.TransformerLayer_{}.Linear_0"),
        (["TransformerBlock_0.TransformerLayer_7.Linear_1"], BF16, 2),
    ],
    "blocks without numbers": blocks("model.decoder_layer", high=[7, 8]),
    "MLPs without numbers": blocks("mlp", high=[7, 8]),
    "Transformer Engine's own range": blocks("LayerNormMLP forward", high=[7, 8]),
    "a block beside a head": [*blocks(high=[7]), (["lm_head"], BF16, 300)],
}
HEALTHY = {
    "an unlabelled head": [*blocks(), ([], BF16, 600)],
    "a labelled head": [*blocks(), (["model.lm_head"], BF16, 600)],
    "numbered heads": [*blocks(), *(([f"heads.{n}.proj"], BF16, 200) for n in range(3))],
    "a head of several layers": [*blocks(), (["lm_head.layers.0"], BF16, 600)],
    "the head of a predictor": [*blocks(), (["mtp.layers.0.output_layer"], BF16, 600)],
    "the last of a Sequential": blocks("model.{}", high=[79]),
    "the profiler's name for a head": [
        *blocks("nn.Module: LlamaDecoderLayer_{}"),
        (["nn.Module: LlamaForCausalLM_0", "nn.Module: Linear_560"], BF16, 600),
    ],
    "a head in each numbered chunk": [
        ([f"chunk {n}"], *kernel) for n in range(4) for kernel in ((FP8, 900), (BF16, 70))
    ],
    "an MLP as the head": [*blocks(), (["lm_head.mlp"], BF16, 300), (["mlp_head"], BF16, 300)],
    "routers in MLPs without numbers": [*blocks("mlp"), (["mlp"], BF16, 100)],
    "routers": [*blocks(), *each_block("mlp", "router", duration=6)],
    "routers called gate": [*blocks(), *each_block("mlp", "gate", duration=6)],
    "unlabelled routers after three dense blocks": [*blocks(), *each_block(among=BLOCKS[3:])],
    "routers by their class": [*blocks(), *each_block("nn.Module: Linear_3")],
    "adapters": [*blocks(), *each_block("q_proj", "lora_A", duration=6)],
    "unfused attention": [*blocks(), *each_block("core_attention", duration=6)],
}


@pytest.mark.parametrize("name", FAULTS)
def test_less_than_a_block_does_not_pass_either(name, tmp_path):
    result = judged(tmp_path, FAULTS[name])

    assert result.code == 3 and "no output head" in result.gaps


@pytest.mark.parametrize("name", HEALTHY)
def test_what_is_high_by_design_passes(name, tmp_path):
    result = judged(tmp_path, HEALTHY[name])

    assert (result.code, result.gaps) == (0, "")


@pytest.mark.parametrize(("outputs", "code"), [(8, 0), (1024, 3)])
def test_a_shape_tells_a_router_whatever_its_name(outputs, code, tmp_path):
    trace = ConstructedKineto()
    for block in range(4):
        for label, kernel, type_, n in (("up", FP8, E4M3, 65536), ("pick", BF16, BFLOAT, outputs)):
            sizes = [[512, 4096], [4096, n]]
            with (
                trace.range(f"layers.{block}.{label}"),
                trace.operator("aten::mm", sizes, [type_] * 2),
            ):
                trace.kernel(kernel)

    assert report(trace.save(tmp_path)).code == code
