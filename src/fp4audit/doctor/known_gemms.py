"""A job with one linear layer for each recipe that this GPU runs, named after the recipe.

The last of these recipes also runs a grouped layer, and a layer that is replayed from a CUDA graph.

It runs in the training environment, and writes what it found there to the file that it is given.
"""

import contextlib
import json
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

SIZE = 2048
# For each recipe: its class, and the function that tells whether this GPU runs it.
RECIPES = {
    "delayed": ("DelayedScaling", "is_fp8_available"),
    "current": ("Float8CurrentScaling", "is_fp8_available"),
    "block": ("Float8BlockScaling", "is_fp8_block_scaling_available"),
    "mxfp8": ("MXFP8BlockScaling", "is_mxfp8_available"),
    "nvfp4": ("NVFP4BlockScaling", "is_nvfp4_available"),
}


def find_recipes(facts: dict[str, Any]) -> dict[str, object]:
    try:
        import transformer_engine.pytorch as te
        from transformer_engine.common import recipe
    except Exception as error:
        facts["te_error"] = f"{type(error).__name__}: {error}".partition("\n")[0]
        return {}
    found = {}
    for name, (class_name, is_available) in RECIPES.items():
        available, reason = getattr(te, is_available)(return_reason=True)
        if available:
            found[name] = getattr(recipe, class_name)()
        else:
            facts["unavailable"][name] = reason
    return found


def other_forms(
    te: ModuleType, recipe: object, x: Any, errors: dict[str, str]
) -> dict[str, object]:
    options = {"bias": False, "params_dtype": x.dtype}
    layers = {"grouped": te.GroupedLinear(2, SIZE, SIZE, **options)}
    try:
        layer, example = te.Linear(SIZE, SIZE, **options), x.detach().requires_grad_()
        layers["graph"] = te.make_graphed_callables(layer, (example,), enabled=True, recipe=recipe)
    except Exception as error:
        errors["graph"] = str(error).partition("\n")[0]
    return layers


def main(facts_file: Path) -> None:
    import torch

    facts: dict[str, Any] = {"unavailable": {}, "errors": {}}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = SIZE if device == "cuda" else 16
    recipes = {"bf16": None, **find_recipes(facts)} if device == "cuda" else {"bf16": None}
    facts["recipes"] = list(recipes)
    te: Any = sys.modules.get("transformer_engine.pytorch")
    model = torch.nn.ModuleDict(
        {
            name: (te if recipe else torch.nn).Linear(size, size, bias=False)
            for name, recipe in recipes.items()
        }
    ).to(device, torch.bfloat16)
    x = torch.randn(size, size, device=device, dtype=torch.bfloat16, requires_grad=True)
    if recipes[last := facts["recipes"][-1]]:
        model.update(other_forms(te, recipes[last], x, facts["errors"]))
        facts["forms"] = {"grouped": last, "graph": last}
        facts["recipes"] += facts["forms"]
        recipes |= dict.fromkeys(facts["forms"], recipes[last])
        # The captured graph keeps autograd nodes of its own stream alive, which is harmless here.
        warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    while True:
        for name in [name for name in recipes if name not in facts["errors"]]:
            try:
                with (
                    te.autocast(recipe=recipes[name]) if recipes[name] else contextlib.nullcontext()
                ):
                    y = model[name](x, [size // 2] * 2) if name == "grouped" else model[name](x)
                y.float().square().mean().backward()
            except Exception as error:
                facts["errors"][name] = str(error).partition("\n")[0]
        facts_file.write_text(json.dumps(facts))
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
