"""Judges real rehearsals again from their traces."""

import json
import tarfile
from copy import deepcopy

import jsonschema
import pytest
from support import DEMOS, ROOT, RUNS, fp4audit, real, report_on, saved

from fp4audit.audit.model import Collective, RehearsedRank
from fp4audit.data import tomllib
from fp4audit.figures.links import load_of
from fp4audit.kernels.classifier import Classifier
from fp4audit.loading.inputs import load_job
from fp4audit.patterns import Pattern

DATA = ROOT / "tests" / "data" / "rehearsal"
TWO_STAGES = DEMOS / "rehearsal.tar.xz"
SCHEMA = json.loads((ROOT / "src" / "fp4audit" / "render" / "report.schema.json").read_text())
MIB = 2**20


@pytest.fixture(scope="module")
def recorded():
    return load_job([TWO_STAGES], Classifier())


@pytest.fixture
def alone(recorded):
    """As if it had had the GPU to itself."""
    audit = deepcopy(recorded)
    for rank in audit.ranks:
        rank.shares_gpu = False
    return audit


@pytest.fixture
def turns(tmp_path):
    with tarfile.open(TWO_STAGES) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (path := tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return sorted((tmp_path / "runs").iterdir())


def test_a_fault_in_one_stage_fails_and_every_format_names_the_rehearsal(tmp_path):
    files = [tmp_path / f"report.{suffix}" for suffix in ("json", "sarif", "xml", "md", "html")]

    result = fp4audit("report", *(word for file in files for word in ("-o", file)), TWO_STAGES)

    report = json.loads(files[0].read_text())
    jsonschema.validate(report, SCHEMA)
    errors = [(f["rule"], f["ranks"]) for f in report["findings"] if f["severity"] != "note"]
    assert (result.code, errors, report["gaps"]) == (1, [("precision-fallback", [32])], [])
    assert [(r["rank"], r["stage"]) for r in report["rehearsal"]["ranks"]] == [(0, 0), (32, 1)]
    assert report["unrecorded_ranks"] == 62
    for text in (result.text, *(file.read_text() for file in files[1:])):
        assert "ranks 0, 32 of 64" in text.replace("`", "")
    assert "rank 32 (stage 1): 1.1 GiB of 79.2 GiB, would send 176 MiB" in result.text
    assert "wrong-result" not in report["unjudged"]
    for rule in ("dead-gradients", "weights-not-updated", "out-of-range", "host-bound"):
        assert "rehearsal" in report["unjudged"][rule]


def test_stock_megatron_on_its_own_fake_backend_passes_as_a_rehearsal():
    result = fp4audit("report", DATA / "fake_backend.tar.xz")

    assert result.code == 0
    assert "PASS: FP8 ran as requested, in a rehearsal of rank 0 of 512, numbers" in result.text
    assert "checkpoint was not saved" in result.text


def test_a_real_run_is_no_rehearsal(tmp_path):
    result = report_on("clean_current", tmp_path)

    assert result.json["rehearsal"] is None
    assert "dead-gradients" not in result.json["unjudged"]


def test_the_stand_ins_own_kernels_are_not_counted(recorded):
    assert not [kernel for kernel in recorded.kernels if "normal_" in kernel.name]
    assert {row.total_us for row in recorded.collectives} == {None}


def test_a_stage_that_was_meant_and_did_not_run_rules_out_a_pass(turns):
    result = fp4audit("report", "--format", "json", turns[0])

    assert (result.code, result.json["gaps"][0]["message"]) == (3, "The rehearsal lacks rank 32.")


def test_one_named_stage_passes_unless_the_settings_need_the_whole_model(turns):
    manifest = turns[0] / "fp4audit-run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"rehearsed": [0]}))
    (turns[0].parent / "ends.toml").write_text("[rules.precision-fallback]\ntail_share = 0.2")

    plain = fp4audit("report", turns[0])
    with_ends = fp4audit("report", "--config", turns[0].parent / "ends.toml", turns[0])

    assert (plain.code, with_ends.code) == (0, 3)
    assert "--rehearse auto/64" in plain.text
    assert "not every stage was rehearsed" in with_ends.text


def test_ranks_of_different_pipelines_each_speak_for_their_stage(alone, tmp_path):
    others = [RehearsedRank(rank, False, stage) for rank, stage in ((1, 0), (48, 2), (49, 2))]
    alone.rehearsal += others

    assert report_on(alone, tmp_path).json["rehearsal"]["unrehearsed_stages"] == [48]


def test_turns_that_are_days_apart_are_one_job(turns):
    manifest = turns[1] / "fp4audit-run.json"
    later = {"created": "2099-01-01T00:00:00+00:00"}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | later))

    assert fp4audit("report", "--format", "json", *turns).json["gaps"] == []


@pytest.mark.parametrize("order", [1, -1])
def test_a_rehearsal_never_merges_with_a_real_run(order):
    result = fp4audit("report", *[TWO_STAGES, RUNS / "two_ranks.tar.xz"][::order])

    assert result.code == 2
    assert "only one is a rehearsal" in result.stderr


def test_link_speeds_tell_whether_faster_gemms_can_help(alone, tmp_path):
    file = saved(alone, tmp_path)

    figures = report_on(alone, tmp_path, "--links", "nvlink=450,network=50").json["rehearsal"]
    fast = fp4audit("report", "--links", "nvlink=450,network=50", file)
    slow = fp4audit("report", "--links", "nvlink=450,network=1", file)

    # A node has 4 of the 16 replicas, which share the 12/16 of 2 x 64 MiB that come from outside.
    # The next stage is on another node.
    over_network = 2 * 64 * MIB * (12 / 16) / 4 + 4 * MIB
    first = figures["ranks"][0]
    assert first["estimated_traffic_us"] == pytest.approx(over_network / 50e3, rel=0.01)
    assert first["computing_us"] == alone.ranks[0].busy_us / 5
    assert "Faster GEMMs can help: the network needs" in fast.text
    assert "Faster GEMMs cannot help: the network needs" in slow.text
    assert "(estimated" in slow.text
    assert "BF16 for the computing of rank" in fast.text


@pytest.mark.parametrize(
    ("op", "size", "stride", "nvlink", "network"),
    [
        ("all_gather", 8, 1, 7 / 8, 0),
        ("reduce_scatter", 8, 8, 0, 7 / 8),
        ("all_reduce", 16, 1, 2 * 14 / 16, 2 * 1 / 16),
        ("all_to_all", 64, 1, 7 / 64, 56 / 64),
        ("broadcast", 8, 1, 1, 0),
        ("send", 4, 2, 1, 0),
        ("recv", 8, 64, 0, 1),
    ],
)
def test_what_each_link_carries_of_a_tensor(op, size, stride, nvlink, network):
    row = Collective(0, op, "other", 2, steps=2, bytes=2, group_size=size, group_stride=stride)

    assert load_of([row], domain=8) == pytest.approx((nvlink, network))


@pytest.mark.parametrize(
    "text", ["450", "nvlink=450", "nvlink=0,network=1", "nvlink=nan,network=1", "a=1,network=1"]
)
def test_mistyped_links_are_refused(text):
    result = fp4audit("report", "--links", text, real("clean_current"))

    assert result.code == 2
    assert "nvlink=450,network=50" in result.stderr


def test_a_rank_that_nearly_fills_the_card_is_named(alone, tmp_path):
    roomy = fp4audit("report", saved(alone, tmp_path)).text
    alone.ranks[1].nvml_peak_bytes = int(0.95 * alone.run.gpu_bytes)

    assert "nearly fills" not in roomy
    assert "Rank 32 nearly fills the card" in fp4audit("report", saved(alone, tmp_path)).text


def test_init_bench_and_compare_take_a_rehearsal(alone, tmp_path):
    file = saved(alone, tmp_path)

    drafted = fp4audit("init", "-o", "-", file)
    shapes = fp4audit("bench", "--shapes-only", file)
    alike = fp4audit("compare", file, file)
    unlike = fp4audit("compare", "--max-slowdown", "5", real("clean_current"), file)

    assert [each.code for each in (drafted, shapes, alike, unlike)] == [0, 0, 0, 3]
    for result in (drafted, shapes, alike):
        assert "rehearsal of ranks 0, 32 of 64" in result.text
    (text,) = tomllib.loads(drafted.stdout)["precision"][0]["modules"]
    mapped = {each.module for each in alone.layers if Pattern.parse(text).matches(each.module)}
    assert mapped == {each.module for each in alone.layers} - {"output_layer"}
    assert "cannot be held against a real one" in unlike.text
