"""Only the activation is compiled, so torchao's row-wise casts still run kernel by kernel."""

import torch
from model import Decoder, train
from torchao.float8 import Float8LinearConfig, convert_to_float8_training


def mlp(size):
    up, down = (
        torch.nn.Linear(*sizes, bias=False) for sizes in ((size, 4 * size), (4 * size, size))
    )
    return torch.nn.Sequential(up, torch.compile(torch.nn.GELU()), down)


model = Decoder(4096, 2, mlp)
convert_to_float8_training(model.layers, config=Float8LinearConfig.from_recipe_name("rowwise"))
train(model)
