"""The choice as Megatron's --te-precision-config-file, which is Bridge's quant_recipe."""

import glob
from typing import TextIO

from fp4audit.data import load_rules
from fp4audit.preview.results import Preview
from fp4audit.preview.views.wording import preamble
from fp4audit.toml_text import toml_comment, toml_string

# How to use the file, and how to choose the FP8 recipe that was emulated.
_USES = {
    "megatron": (
        "Launch with: {} --te-precision-config-file THIS_FILE",
        "--fp8-recipe tensorwise",
    ),
    "megatron-bridge": (
        "Set {}, and in the recipe: cfg.model.quant_recipe = "
        'megatron.core.quantization.utils.load_quantization_recipe("THIS_FILE")',
        "mixed_precision.fp8_recipe=tensorwise",
    ),
}
_STAGES = (
    "Megatron numbers each pipeline stage's blocks from 0: keep the previewed pipeline layout."
)
# A recipe with no format is BF16.
_CONFIGS = """
configs:
  bf16:
    transformer_engine_config_type: TEQuantizationParams
    training_recipe: {}"""


def write(preview: Preview, out: TextIO) -> None:
    """Writes the choice as YAML, whose comments and strings are the same as TOML's."""
    survey = preview.survey
    framework = "megatron-bridge" if "megatron-bridge" in survey.frameworks else "megatron"
    sentence, tensorwise = _USES[framework]
    format_ = load_rules(f"frameworks/{framework}")["formats"][survey.recipe]
    use = sentence.format(f"{format_} {tensorwise}" if survey.recipe == "fp8" else format_)
    names = dict.fromkeys(row.path_in_stage for row in preview.kept)
    lines = [*map(toml_comment, [*preamble(preview), use, _STAGES]), _CONFIGS]
    lines.append("matchers:" if names else "matchers: {}")
    for number, name in enumerate(names):
        pattern = toml_string(glob.escape(name))
        lines.append(
            f"  keep{number}: {{config: bf16, type: glob, enabled: true, pattern: {pattern}}}"
        )
    out.write("\n".join(lines) + "\n")
