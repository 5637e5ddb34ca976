"""What the probe reads from NeMo Automodel's `fp8` section, on the CPU."""

import shlex

from advice import advice, flags_in
from installed import JOBS, needs
from support import fp4audit

from fp4audit.audit import store
from fp4audit.verdict.causes import filter_without
from fp4audit.verdict.stack import Stack

pytestmark = needs("nemo-automodel")


def audit_of(folder, *overrides):
    options = ("--profiler", "torch", "--no-numerics", "--steps", "1", "--save", "run.fp4audit")
    fp4audit("check", *options, JOBS / "automodel_job.py", *overrides, cwd=folder, env={})
    return store.load(folder / "run.fp4audit")


def converted(audit):
    return {layer.module for layer in audit.layers if layer.converted}


def test_the_advised_filter_can_be_pasted(tmp_path):
    before = audit_of(tmp_path, "--fp8.enabled=true", '--fp8.filter_fqns=["lm_head","gate"]')
    stack = Stack(before)
    fix = stack.words("filtered")["fix"].format(filter=filter_without(stack, ("gate_proj",)))

    after = audit_of(tmp_path, "--fp8.enabled=true", *shlex.split(fix.split("`")[1]))

    assert (converted(before), converted(after)) == ({"up_proj"}, {"gate_proj", "up_proj"})
    assert {layer.module for layer in after.layers if layer.declared} == {"odd_proj", "lm_head"}


def test_a_section_that_is_not_enabled_asks_for_nothing(tmp_path):
    audit = audit_of(tmp_path)

    assert audit.layers and (audit.requests, Stack(audit).frameworks) == ([], [])


def test_the_advised_fields_exist():
    from nemo_automodel.components.quantization.fp8 import FP8Config

    flags = {flag for flag, _ in flags_in(advice(["torchao", "automodel"]))}
    fields = {flag.removeprefix("--fp8.") for flag in flags if flag.startswith("--fp8.")}

    assert len(fields) > 3 and fields <= vars(FP8Config()).keys()
