"""Constructed: the sizes of the models in Bridge's recipes, which it would download."""

import transformers

FAMILIES = ("llama", "qwen", "deepseek", "nemotronh")


def sized(kind, layers, hidden, heads, groups, **more):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": groups, "dtype": "bfloat16"}
    sizes |= {"num_hidden_layers": layers, "hidden_size": hidden}
    return getattr(transformers, f"{kind}Config")(
        architectures=[f"{kind}ForCausalLM"], **sizes, **more
    )


def llama(layers, hidden, heads, inner):
    return sized("Llama", layers, hidden, heads, 8, intermediate_size=inner, vocab_size=128256)


def qwen(layers, hidden, heads, expert):
    return sized("Qwen3Moe", layers, hidden, heads, 4, head_dim=128, moe_intermediate_size=expert)


def nemotron(layers, hidden, heads, experts, chosen, **more):
    more |= {"hybrid_override_pattern": ("MEMEM*E" * layers)[:layers], "mamba_num_heads": heads * 2}
    more |= {"n_routed_experts": experts, "num_experts_per_tok": chosen}
    return sized("NemotronH", layers, hidden, heads, 2, **more)


LATENT = {"moe_latent_size": 1024, "num_nextn_predict_layers": 1}
MODELS = {
    "-8B": llama(32, 4096, 32, 14336),
    "-70B": llama(80, 8192, 64, 28672),
    "-405B": llama(126, 16384, 128, 53248),
    "Qwen3-30B": qwen(48, 2048, 32, 768),
    "Qwen3-235B": qwen(94, 4096, 64, 1536),
    "Qwen3-Next": sized("Qwen3Next", 48, 2048, 16, 2),
    "DeepSeek-V3": sized("DeepseekV3", 61, 7168, 128, 128, num_nextn_predict_layers=1),
    "Nano": nemotron(52, 2688, 32, 128, 6),
    "Lightning": nemotron(52, 2688, 32, 128, 6, num_nextn_predict_layers=1),
    "Super": nemotron(88, 4096, 32, 512, 22, **LATENT),
    "Ultra": nemotron(108, 8192, 64, 512, 22, **LATENT),
}


def replace_downloads():
    from megatron.bridge import AutoBridge

    AutoBridge.from_hf_pretrained = lambda name, **_: AutoBridge.from_hf_config(
        next(model for part, model in MODELS.items() if part in name)
    )
