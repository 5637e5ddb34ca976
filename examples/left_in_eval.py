"""A validation leaves the model in eval mode, and the script's autocast follows that mode."""

import transformer_engine.pytorch as te
from model import RECIPES, Decoder, train

model, chosen = Decoder(1024, 2).eval(), RECIPES["current"]()
train(model, lambda: te.autocast(enabled=model.training, recipe=chosen), batch=2)
