"""Puts recipes through Bridge's validation, as bridge_pretrain.py would train them.

Each argument is a command line for that, after the variables of its environment. Constructed: the
card, and Transformer Engine's presence.
"""

import json
import os
import sys
from unittest import mock

import bridge_pretrain
import lacking
from megatron.bridge.training import comm_overlap
from megatron.bridge.training.config import runtime_config_update

lacking.for_validation()
comm_overlap.HAVE_TE = True
found = []
for words in map(str.split, sys.argv[1:]):
    with mock.patch.dict(os.environ, dict(word.split("=") for word in words if "=" in word)):
        options = bridge_pretrain.parse([word for word in words if "=" not in word])
        config = bridge_pretrain.configure(options)
        runtime_config_update(config)
    found.append(vars(getattr(config.model, "transformer", config.model)) | vars(config.model))
print("MODELS", json.dumps(found, default=str, skipkeys=True))
