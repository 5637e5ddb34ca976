"""The recipes of Megatron-Bridge that docs/support.md lists, as bridge_pretrain.py trains them."""

from typing import NamedTuple


class Case(NamedTuple):
    recipe: str
    precision: str
    faulty_layer: str
    ranks: int = 1


CASES = {
    "graph": Case("llama3_8b_pretrain_8gpu_b200_fp8mx", "mxfp8", "decoder.layers.1.mlp.linear_fc2"),
    "tp": Case(
        "llama3_70b_pretrain_64gpu_b200_nvfp4",
        "nvfp4",
        "decoder.layers.1.self_attention.linear_proj",
        ranks=2,
    ),
    "qwen": Case(
        "qwen3_30b_a3b_pretrain_8gpu_gb200_nvfp4",
        "nvfp4",
        "decoder.layers.1.mlp.experts.linear_fc2",
    ),
    "deepseek": Case(
        "deepseek_v3_pretrain_256gpu_b200_nvfp4",
        "nvfp4",
        "mtp.layers.0.mtp_model_layer.self_attention.linear_proj",
    ),
    "nemotron": Case(
        "nemotron_3_nano_pretrain_8gpu_b200_nvfp4", "nvfp4", "decoder.layers.0.mixer.out_proj"
    ),
}
# The recipe, its world size, and the transport that needs real peers.
REHEARSALS = {
    "llama": ("llama3_70b_pretrain_64gpu_h100_fp8cs", 64, "userbuffers"),
    "deepseek": ("deepseek_v3_pretrain_1024gpu_h100_fp8sc_large_scale", 1024, "HybridEP"),
}
