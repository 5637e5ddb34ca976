"""The linear layers of a transformer, as one GPU sees them."""

from collections.abc import Iterator
from dataclasses import dataclass

from fp4audit.bench.alignment import EXPERT_PADDING, padded_for_experts
from fp4audit.bench.recipes import PASSES
from fp4audit.bench.record import Shape, Workload
from fp4audit.errors import InputError


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's attention, which projects queries, keys and values through low ranks."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


@dataclass(frozen=True)
class Mamba:
    """A Mamba-2 mixer, of which only the two projections are linear layers."""

    heads: int
    head_dim: int
    groups: int
    state_size: int


@dataclass(frozen=True)
class Architecture:
    """A transformer's sizes, named after the command's options."""

    hidden_size: int
    intermediate_size: int
    micro_batch_size: int = 1
    sequence_length: int = 4096
    num_hidden_layers: int = 1
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    gated_mlp: bool = False
    num_experts: int = 1
    experts_per_token: int = 1
    expert_intermediate_size: int | None = None
    tensor_parallel_size: int = 1
    expert_parallel_size: int = 1
    shared_expert_size: int | None = None
    dense_layers: int = 0  # of a model with experts
    latent: LatentAttention | None = None
    mamba: Mamba | None = None
    # Where each layer is only one of "mamba", "attention", "mlp" and "moe", as in Nemotron-H.
    layer_kinds: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        return self.micro_batch_size * self.sequence_length

    def layers_with(self, kind: str) -> int:
        layers = self.num_hidden_layers
        if kinds := self.layer_kinds:
            rounds, rest = divmod(layers, len(kinds))
            return rounds * kinds.count(kind) + kinds[:rest].count(kind)
        dense = layers if self.num_experts == 1 else min(self.dense_layers, layers)
        return {"attention": layers, "mlp": dense, "moe": layers - dense, "mamba": 0}[kind]


def workload_of(model: Architecture, origin: str, notes: list[str]) -> Workload:
    shapes = [*_mamba(model), *_attention(model), *_feed_forward(model)]
    if model.num_experts > 1:
        notes = [
            *notes,
            f"Experts get equal shares of the tokens, padded to a multiple of {EXPERT_PADDING}.",
        ]
    origin += f", {model.micro_batch_size} x {model.sequence_length} tokens"
    return Workload(origin, shapes, model.num_hidden_layers, notes=notes)


def _mamba(model: Architecture) -> Iterator[Shape]:
    if (mamba := model.mamba) and (layers := model.layers_with("mamba")):
        heads = _shard(model, mamba.heads, "the number of Mamba heads")
        states = _shard(model, mamba.groups, "the number of Mamba groups") * mamba.state_size
        inner, hidden = heads * mamba.head_dim, model.hidden_size
        # The gate and the input, B and C, and a time step for each head.
        outputs = 2 * inner + 2 * states + heads
        yield Shape("Mamba in", model.tokens, hidden, outputs, _calls(layers))
        yield Shape("Mamba out", model.tokens, inner, hidden, _calls(layers))


def _attention(model: Architecture) -> Iterator[Shape]:
    def shape(name: str, inputs: int, outputs: int) -> Shape:
        return Shape(name, model.tokens, inputs, outputs, _calls(layers))

    if not (layers := model.layers_with("attention")):
        return
    hidden = model.hidden_size
    if latent := model.latent:
        heads = _local_heads(model)
        queries = heads * (latent.qk_nope_head_dim + latent.qk_rope_head_dim)
        if latent.q_lora_rank:
            yield shape("Q down", hidden, latent.q_lora_rank)
        yield shape("Q up" if latent.q_lora_rank else "Q", latent.q_lora_rank or hidden, queries)
        yield shape("KV down", hidden, latent.kv_lora_rank + latent.qk_rope_head_dim)
        keys_and_values = heads * (latent.qk_nope_head_dim + latent.v_head_dim)
        yield shape("KV up", latent.kv_lora_rank, keys_and_values)
        yield shape("attention output", heads * latent.v_head_dim, hidden)
        return
    queries, keys = _attention_widths(model)
    yield shape("QKV", hidden, queries + 2 * keys)
    yield shape("attention output", queries, hidden)


def _attention_widths(model: Architecture) -> tuple[int, int]:
    """The widths of one GPU's queries and of its keys."""
    heads, ways = model.num_attention_heads, model.tensor_parallel_size
    if heads is None:
        if model.num_key_value_heads or model.head_dim:
            raise InputError("--num-key-value-heads and --head-dim need --num-attention-heads")
        width = _shard(model, model.hidden_size, "the hidden size")
        return width, width
    head_dim = model.head_dim or _divide(
        model.hidden_size, "the hidden size", heads, "the number of attention heads"
    )
    kv_heads = model.num_key_value_heads or heads
    _divide(heads, "the number of attention heads", kv_heads, "the number of key-value heads")
    queries = _local_heads(model) * head_dim
    # With more GPUs than key-value heads, each holds a copy of one.
    local = 1 if ways % kv_heads == 0 else _shard(model, kv_heads, "the number of key-value heads")
    return queries, local * head_dim


def _local_heads(model: Architecture) -> int:
    if model.num_attention_heads is None:
        raise InputError("the number of attention heads is missing; give --num-attention-heads")
    return _shard(model, model.num_attention_heads, "the number of attention heads")


def _feed_forward(model: Architecture) -> Iterator[Shape]:
    def mlp(name: str, size: int, layers: int, tokens: int, experts: int = 1) -> Iterator[Shape]:
        width = _shard(model, size, "the intermediate size")
        up = 2 * width if model.gated_mlp else width
        yield Shape(f"{name} up", tokens, model.hidden_size, up, _calls(layers), experts)
        yield Shape(f"{name} down", tokens, width, model.hidden_size, _calls(layers), experts)

    if model.experts_per_token > model.num_experts:
        raise InputError(
            f"a token cannot go to {model.experts_per_token} of {model.num_experts} experts; "
            "give --num-experts"
        )
    experts = _divide(
        model.num_experts,
        "the number of experts",
        model.expert_parallel_size,
        "--expert-parallel-size",
    )
    if dense := model.layers_with("mlp"):
        yield from mlp("MLP", model.intermediate_size, dense, model.tokens)
    if sparse := model.layers_with("moe"):
        # Under even routing, a GPU receives as many tokens as it sends.
        routed = padded_for_experts(model.tokens * model.experts_per_token, experts)
        size = model.expert_intermediate_size or model.intermediate_size
        yield from mlp("experts", size, sparse, routed, experts)
        if model.shared_expert_size:
            yield from mlp("shared expert", model.shared_expert_size, sparse, model.tokens)


def _calls(layers: int) -> dict[str, float]:
    return dict.fromkeys(PASSES, layers)


def _shard(model: Architecture, size: int, name: str) -> int:
    return _divide(size, name, model.tensor_parallel_size, "--tensor-parallel-size")


def _divide(size: int, name: str, parts: int, parts_name: str) -> int:
    if size % parts:
        raise InputError(f"{name}, {size}, is not a multiple of {parts_name}, {parts}")
    return size // parts
