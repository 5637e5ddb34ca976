"""A guard against loss spikes takes the tenth step in BF16, after the trace has ended."""

import itertools

import transformer_engine.pytorch as te
from model import RECIPES, Decoder, train

chosen, steps = RECIPES["current"](), itertools.count(1)
train(Decoder(1024, 2), lambda: te.autocast(enabled=next(steps) != 10, recipe=chosen), batch=2)
