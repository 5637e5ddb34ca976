import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4audit.data import tomllib
from fp4audit.patterns import Pattern, exact_patterns, short_patterns
from fp4audit.toml_text import toml_list
from fp4audit.wording import fold

seeded = settings(derandomize=True, deadline=None)
SEGMENTS = st.sampled_from(["a", "b", "0", "1", "2", "10", "01", "1-2", "*", "", "{a, b}"])
ODD_SEGMENTS = st.text(st.characters(codec="utf-8"), max_size=3) | st.text(
    "\\ ,{}*\n1-", max_size=3
)
MODULES = st.lists(SEGMENTS | SEGMENTS | ODD_SEGMENTS, min_size=1, max_size=3).map(".".join)


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        ("layers.1.*", "layers.1.mlp.fc1", "layers.10.mlp"),
        ("layers.{0-2,11}.fc", "layers.11.fc", "layers.3.fc"),
        ("*{1..3}.fc", "layers.2.fc", "layers.12.fc"),
        ("a.{fc1, mlp.*}", "a.mlp.up", "a.fc2"),
        ("heads[0]?", "heads[0]?", "heads0"),
        (r"a\*", "a*", "ab"),
    ],
)
def test_matching(pattern, matching, other):
    assert Pattern.parse(pattern).matches(matching)
    assert not Pattern.parse(pattern).matches(other)


def test_blocks_and_experts_fold_into_one_line():
    modules = [f"layers.{i}.experts.{j}.w{k}" for i in range(61) for j in range(8) for k in (1, 2)]

    assert exact_patterns(modules) == ["layers.{0-60}.experts.{0-7}.{w1, w2}"]


@seeded
@given(st.sets(MODULES, min_size=1, max_size=12), st.sets(MODULES, max_size=12))
def test_written_patterns_match_their_modules_and_no_other(chosen, others):
    for texts in (exact_patterns(chosen), short_patterns(chosen, others)):
        patterns = list(map(Pattern.parse, tomllib.loads(f"x = {toml_list(texts)}")["x"]))

        assert {m for m in chosen | others if any(p.matches(m) for p in patterns)} == chosen


@pytest.mark.parametrize(
    ("modules", "folded"),
    [
        (["a.0.e.0.w", "a.0.e.1.w", "a.1.e.0.w", "a.1.e.1.w"], ["a.{0-1}.e.{0-1}.w"]),
        (["head", "a.3.mlp.fc1", "a.3.attn"], ["a.3.{mlp.fc1, attn}", "head"]),
        (["a.01.w", "a.02.w"], ["a.{01,02}.w"]),
    ],
)
def test_reports_and_settings_fold_names_alike(modules, folded):
    assert fold(modules) == exact_patterns(modules) == folded


@seeded
@given(st.integers(0, 1200), st.integers(0, 1200))
def test_a_range_matches_its_numbers_and_no_other(first, more):
    pattern = Pattern.parse(f"{{{first}-{first + more}}}")

    assert [n for n in range(2500) if pattern.matches(str(n))] == [*range(first, first + more + 1)]
