"""All that fp4audit may tell the user of a framework to write."""

import io
import re
from importlib import import_module

import msgspec
from support import recording

from fp4audit.preview.choice import choose
from fp4audit.preview.results import Survey
from fp4audit.preview.views import megatron
from fp4audit.verdict.stack import Stack

MEGATRON = ["megatron", "megatron-early"]
BRIDGE = [*MEGATRON, "megatron-bridge"]
TORCHTITAN = {
    "0.2": ["torchao", "torchtitan"],
    "0.3": ["torchao", "torchtitan", "torchtitan-config"],
    "0.4": ["torchao", "torchtitan", "torchtitan-config", "torchtitan-recipes"],
}


def strings(value):
    if isinstance(value, dict):
        # A withdrawn offer is never shown.
        value = [] if value.get("precisions") == [] else list(value.values())
    if isinstance(value, list):
        return [string for each in value for string in strings(each)]
    return [value] if isinstance(value, str) else []


def advice(frameworks, adapter=None):
    stack = Stack(recording("clean_current"))
    stack.frameworks = frameworks
    terms = msgspec.to_builtins(stack.terms)
    said = strings([terms[key] for key in terms.keys() - {"signs", "filter"}])
    if adapter:
        said += import_module(f"fp4audit.probe.frameworks.{adapter}").ADAPTER.ways_out.values()
    for recipe in ("nvfp4", "mxfp8", "fp8") if "megatron" in frameworks else ():
        survey = Survey(recipe, "train.py", None, [], True, False, 0, [], [], [], frameworks)
        megatron.write(choose(survey, 0), out := io.StringIO())
        said += [line for line in out.getvalue().splitlines() if "THIS_FILE" in line]
    return "\n".join(said)


def flags_in(text):
    """Each with the word after it, which may be its value."""
    return set(
        re.findall(r"(?<![\w-])(--[a-z][\w.-]*\w)(?: ([a-z0-9]\w*)(?=`|$| --))?", text, re.M)
    )


def fields_in(text):
    """Dotted names, but for calls, with their values."""
    text = re.sub(r"[\w.]+\(|--[\w.-]+|cfg\.|torch\.compile", "", text)
    return set(re.findall(r"(?<![\w.])([a-z_]+(?:\.[a-z_]\w*)+)(?:=(\w+))?", text))
