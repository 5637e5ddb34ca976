"""The choice as Hydra's overrides for a BioNeMo recipe, which counts its blocks from 1."""

from collections import Counter
from typing import TextIO

from fp4audit.preview.results import Preview
from fp4audit.preview.views.wording import preamble
from fp4audit.toml_text import toml_comment
from fp4audit.wording import fold, some, split_index

_FP8_RECIPE = "fp8_config.fp8_recipe=transformer_engine.common.recipe."
_RECIPES = {
    "nvfp4": [],
    "mxfp8": [f"{_FP8_RECIPE}MXFP8BlockScaling", "fp8_config.fp8_format=E4M3"],
    "fp8": [f"{_FP8_RECIPE}Float8CurrentScaling"],
}


def write(preview: Preview, out: TextIO) -> None:
    survey = preview.survey
    places = {row: split_index(row.module)[:2] for row in survey.candidates}
    ((stack, _),) = Counter(stack for stack, _ in places.values()).most_common(1)
    blocks = {row: at + 1 for row, (of, at) in places.items() if of == stack and at is not None}
    low = sorted({number for row, number in blocks.items() if row not in preview.high})
    comments = [*preamble(preview), "Add these to the command line: $(grep -v '^#' FILE)"]
    if outside := fold(row.module for row in places if row not in blocks):
        comments.append(f"WARNING: The list does not reach {some(outside)}.")
    name = "fp4" if survey.recipe == "nvfp4" else "fp8"
    listed = f"{name}_layers=[{','.join(map(str, low))}]"
    overrides = [f"{name}_config.enabled=true", *_RECIPES[survey.recipe], listed]
    out.write("\n".join([*map(toml_comment, comments), *overrides]) + "\n")
