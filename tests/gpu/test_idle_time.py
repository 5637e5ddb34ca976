"""Each cause of idle time in examples/idle_time.py is found, with its line. Needs the whole GPU."""

import pytest
from support import EXAMPLES, fp4audit

SCRIPT = EXAMPLES / "idle_time.py"
each_profiler = pytest.mark.parametrize("profiler", ["nsys", "torch"])


def check(fault, profiler, folder):
    options = ("--profiler", profiler, "--no-reference", "--format", "json", "--save", folder)
    result = fp4audit("check", *options, SCRIPT.name, fault, cwd=EXAMPLES)
    assert (result.code, result.json["unjudged"].get("host-bound")) == (0, None), result.gaps
    return result


def line_of(text):
    lines = enumerate(SCRIPT.read_text().splitlines(), start=1)
    return next(f"{SCRIPT.name}:{number}" for number, line in lines if text in line)


@each_profiler
def test_a_slow_loader(profiler, tmp_path):
    (finding,) = check("loader", profiler, tmp_path).findings("host-bound")

    assert finding["cause"] == f"the GPU waits for the data loader, at {line_of('time.sleep')}"


@each_profiler
def test_an_item_in_each_block(profiler, tmp_path):
    largest = check("item", profiler, tmp_path).json["idle"][0]

    assert (largest["cause"], largest["source"]) == ("synchronization", line_of(".item()"))


@each_profiler
def test_their_healthy_twin(profiler, tmp_path):
    result = check("healthy", profiler, tmp_path)

    assert result.findings("host-bound") + result.findings("fp32-activations") == []
    assert {each["output_type"] for each in result.json["gemms"]} == {"bf16"}
