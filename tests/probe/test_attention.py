"""FP8 attention's figures. Constructed: PyTorch's own attention stands for the kernel."""

import pytest

torch = pytest.importorskip("torch")

from fp4audit.probe.numerics import attention  # noqa: E402

PLACES, LENGTH = 256, 160
Float8 = type("Float8TensorStorage", (), {"__module__": "transformer_engine"})


def cast(values):
    storage = Float8()
    storage._data = values.detach().to(torch.float8_e4m3fn).view(torch.uint8)
    storage._scale_inv = torch.ones(1)
    return storage


def errors(mask, kernels_mask):
    """Of the output and the queries' gradient, where the kernel applies another mask."""
    torch.manual_seed(0)
    q, k, v, d_o = torch.randn(4, 2, PLACES, 1, 32).to(torch.float8_e4m3fn).float()
    length = LENGTH if "padding" in kernels_mask else PLACES
    output = torch.nn.functional.scaled_dot_product_attention(
        q.requires_grad_().transpose(1, 2),
        *(each[:, :length].transpose(1, 2) for each in (k, v)),
        is_causal="causal" in kernels_mask,
    ).transpose(1, 2)
    output.backward(d_o)
    for each in (q, k, v, d_o, output, q.grad) if "padding" in mask else ():
        each.data[-1, LENGTH:] = torch.nan
    ends = torch.tensor([0, PLACES, PLACES + LENGTH], dtype=torch.int32)
    given = {"q": cast(q), "k": cast(k), "v": cast(v), "d_o": cast(d_o), "o": output.detach()}
    given |= {"attn_mask_type": mask, "cu_seqlens_q": ends, "cu_seqlens_kv": ends}
    given |= {"qkv_layout": "bshd_bshd_bshd", "attn_scale": None, "window_size": (-1, -1)}
    assert attention._is_plain(given | {"attn_bias_type": "no_bias", "dropout": 0})
    both = attention._forward(given, given["o"]), attention._backward(given, q.grad)
    return [float(figures["error"]) for figures in both]


@pytest.mark.parametrize("mask", ["no_mask", "causal", "padding", "padding_causal"])
def test_a_kernel_that_keeps_to_its_mask_has_no_error(mask):
    assert all(error < 1e-4 for error in errors(mask, mask))


@pytest.mark.parametrize(
    ("mask", "applied"), [("padding", "no_mask"), ("padding_causal", "padding")]
)
def test_a_mask_that_leaks_shows_in_both_passes(mask, applied):
    assert all(error > 0.3 for error in errors(mask, applied))
