"""The choice of layers and its formats, on constructed surveys."""

import fnmatch
import io
import json
import re

import pytest
from output_support import MARKUP
from scripts import write
from support import fp4audit

from fp4audit.audit.model import Gap
from fp4audit.capture.destinations import is_report
from fp4audit.policy.loading import load_settings
from fp4audit.preview.choice import choose
from fp4audit.preview.results import PASSES, PreviewedLayer, Survey
from fp4audit.preview.views import bionemo, megatron, precision_map, torchtitan
from fp4audit.render import formats
from fp4audit.wording import split_index


def row(module, impact=1.0, flops=1, **fields):
    fields = {"path_in_stage": module, "errors": dict.fromkeys(PASSES, 0.15)} | fields
    return PreviewedLayer(
        module, in_features=64, out_features=64, flops=flops, impact=impact, **fields
    )


def previewed(rows, budget, command="train.py", gaps=()):
    survey = Survey("nvfp4", command, "CPU", rows, True, False, 4096, list(gaps), [], [])
    return choose(survey, budget)


def llama(*sensitive, budget=3 / 36):
    names = [f"layers.{n}.{part}" for n in range(12) for part in ("attn.wq", "attn.wo", "w1")]
    rows = [row(name, 100 if name.startswith(sensitive) else 1) for name in names]
    return previewed([*rows, row("output", 1000, 20, by_design="output head")], budget)


def names(rows):
    return [each.module for each in rows]


def written(view, preview):
    view.write(preview, out := io.StringIO())
    return out.getvalue()


def drawn(format_name, preview):
    formats.write(preview, formats.views_of("preview"), format_name, out := io.StringIO())
    return out.getvalue()


def filters(preview):
    lines = re.findall(r"(?m)^(\w+) = (.*)", written(torchtitan, preview))
    return {key: json.loads(entries) for key, entries in lines}


@pytest.mark.parametrize("format_name", ["text", "json", "html"])
def test_a_preview_may_replace_an_earlier_one(tmp_path, format_name):
    assert is_report(write(tmp_path, "earlier", drawn(format_name, llama("layers.1."))))


def test_the_choice_beside_the_last_blocks():
    preview = llama("layers.1.")
    shown = " ".join(drawn("text", preview).split())

    assert names(preview.kept) == ["layers.1.attn.wq", "layers.1.attn.wo", "layers.1.w1"]
    assert names(preview.last) == ["layers.11.attn.wq", "layers.11.attn.wo", "layers.11.w1"]
    assert "by impact 3 8.3% 90.1%" in shown
    assert "the last blocks 3 8.3% 0.9%" in shown
    assert "does not predict the final loss" in shown


@pytest.mark.parametrize(("large", "kept"), [(10, ["large"]), (3, ["a", "b"])])
def test_the_budget_buys_the_most_impact(large, kept):
    rows = [row("a", 2), row("b", 2), row("large", large, 10), row("rest", 1, 88)]

    assert names(previewed(rows, 0.1).kept) == kept


def test_an_unjudged_layer_is_not_chosen():
    assert names(previewed([row("a"), row("b", None, unjudged="compiled")], 1).kept) == ["a"]


def test_layers_that_megatron_cannot_tell_apart_are_kept_together():
    rows = [
        row(
            f"decoder.layers.{n}.fc",
            100 if n == 3 else 1,
            path_in_stage=f"decoder.layers.{n % 2}.fc",
        )
        for n in range(4)
    ]
    preview = previewed(rows, 0.5)

    assert names(preview.kept) == ["decoder.layers.1.fc", "decoder.layers.3.fc"]
    assert re.findall('pattern: "(.*)"', written(megatron, preview)) == ["decoder.layers.1.fc"]


@pytest.mark.parametrize("sensitive", [("layers.1.",), ("layers.1.w1", "layers.10.attn")])
def test_each_file_selects_just_the_choice(tmp_path, sensitive):
    preview = llama(*sensitive)
    every, kept = set(names(preview.survey.rows)), set(names(preview.kept))
    settings = load_settings(write(tmp_path, "keep.toml", written(precision_map, preview)))
    (entry,) = settings.precision_map
    patterns = re.findall('pattern: "(.*)"', written(megatron, preview))
    found = {
        key: {name for name in every if any(part in name for part in parts)}
        for key, parts in filters(preview).items()
    }

    assert kept == {name for name in every if name.startswith(sensitive)}
    assert (settings.expect, entry.precision) == ("nvfp4", "bf16")
    assert {name for name in every if entry.matching(name, "fprop")} == kept
    assert {name for each in patterns for name in fnmatch.filter(every, each)} == kept
    assert found == {"filter_fqns": kept | {"output"}, "fqns": every - kept - {"output"}}


def test_what_torchtitans_filter_cannot_do_is_said():
    rows = [row("attn.wq", 9), row("attn.wq_b"), row("experts.w1", 9, is_grouped=True)]
    said = written(torchtitan, previewed(rows, 0.7))

    assert "No entry can avoid matching attn.wq_b" in said
    assert "do not reach grouped experts: experts.w1" in said
    assert "WARNING" not in written(torchtitan, llama("layers.1."))
    # An empty list of layers to convert would convert them all.
    assert filters(llama(budget=1)).keys() == {"filter_fqns"}


def with_markup():
    rows = [row(f"::{MARKUP}.{number}.{MARKUP}", number) for number in range(4)]
    return previewed(rows, 0.25, MARKUP, [Gap(MARKUP, MARKUP)])


def test_names_stay_text(tmp_path):
    preview = with_markup()
    settings = load_settings(write(tmp_path, "keep.toml", written(precision_map, preview)))

    assert settings.precision_map[0].matching(preview.kept[0].module, "fprop")
    files = [written(view, preview) for view in (megatron, torchtitan)]
    for text in (*files, drawn("text", preview), drawn("html", preview)):
        assert not re.search("(?m)\x1b|^ *::", text)


def test_the_map_marks_the_choice_and_shows_what_is_unjudged():
    rows = [row("layers.0.fc", 9), row("layers.1.fc"), row("layers.2.fc", None), row("embed")]

    cells = re.findall(
        r'(?s)<g class="cell (\w+)"><title>(.*?):(.*?)</g>', drawn("html", previewed(rows, 0.25))
    )

    assert [(module, colour, "dotted" in rest) for colour, module, rest in cells] == [
        ("layers.0.fc", "heat4", True),
        ("layers.1.fc", "heat2", False),
        ("layers.2.fc", "missing", False),
        ("embed", "heat2", False),
    ]


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["--keep", "101", "train.py"], "from 0 to 100"),
        (["--keep", "nan", "train.py"], "from 0 to 100"),
        (["--recipe", "int4", "train.py"], "'nvfp4', 'mxfp8', 'fp8'"),
        (["--step-on", "step", "train.py"], "MODULE:FUNCTION"),
        (["-o", "keep.csv", "train.py"], ".toml, .yaml"),
        (["-o", "job.yaml", "train.py", "--config=job.yaml"], "would overwrite"),
        (["-o", "job.yaml", "train.py"], "not a choice that preview wrote"),
        (["trian.py"], "no such script"),
    ],
)
def test_bad_input_starts_nothing(tmp_path, arguments, told):
    write(tmp_path, "train.py", "open('job.yaml', 'w')")
    settings = write(tmp_path, "job.yaml", "lr: 1")
    result = fp4audit("preview", *arguments, cwd=tmp_path)

    assert (result.code, settings.read_text()) == (2, "lr: 1")
    assert told in result.stderr


def test_whole_blocks_are_kept_and_bionemo_counts_them_from_one():
    survey = llama("layers.0.attn.wo", "layers.9.w1").survey

    preview = choose(survey, 7 / 36, by_blocks=True)

    assert [split_index(name)[1] for name in names(preview.kept)] == [0, 0, 0, 9, 9, 9]
    assert [split_index(name)[1] for name in names(preview.last)] == [10, 10, 10, 11, 11, 11]
    overrides = [line for line in written(bionemo, preview).splitlines() if line[0] != "#"]
    assert overrides == ["fp4_config.enabled=true", "fp4_layers=[2,3,4,5,6,7,8,9,11,12]"]
