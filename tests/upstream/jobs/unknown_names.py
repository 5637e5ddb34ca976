"""Prints those of the [name, value] pairs on standard input that a framework would not take."""

import argparse
import dataclasses
import json
import sys
import typing
from importlib import import_module

import lacking


def megatron():
    from megatron.training.arguments import add_megatron_arguments

    parser = add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    flags = {flag: action for action in parser._actions for flag in action.option_strings}

    def takes(name, value):
        choices = name in flags and flags[name].choices
        return name in flags and (not (value and choices) or value in map(str, choices))

    return takes


def bridge():
    lacking.for_bridge()
    from megatron.bridge.training.config import ConfigContainer

    return lambda name, value: has_field(ConfigContainer, name.split("."), value)


def torchtitan():
    from torchtitan import __version__, config

    if __version__.startswith("0.4"):
        lacking.for_torchtitan()
    else:
        lacking.hollow("datasets", "PIL")
    if not (top := getattr(config, "JobConfig", None)):
        from torchtitan.trainer import Trainer

        top = Trainer.Config

    def takes(name, value):
        if name[0].isupper():
            homes = ("torchtitan.config.transform", "torchtitan.config.transform.dist_moe")
            return any(hasattr(import_module(home), name) for home in homes)
        return has_field(top, name.removeprefix("--").split("."), value)

    return takes


def has_field(kind, path, value):
    """Of a union of configs, one must have it."""
    if typing.get_origin(kind) is typing.Literal:
        return not path and value in ("", "null", *typing.get_args(kind))
    if kinds := [each for each in typing.get_args(kind) if each is not type(None)]:
        return any(has_field(each, path, value) for each in kinds)
    if not path or not dataclasses.is_dataclass(kind):
        return not path
    found = next((each for each in dataclasses.fields(kind) if each.name == path[0]), None)
    if found and isinstance(found.type, str) and path[1:]:
        found.type = typing.get_type_hints(kind)[found.name]
    return bool(found) and has_field(found.type, path[1:], value)


takes = globals()[sys.argv[1]]()
print(json.dumps([pair for pair in json.load(sys.stdin) if not takes(*pair)]))
