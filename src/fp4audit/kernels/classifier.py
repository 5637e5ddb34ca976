"""What a kernel's name says about its role and precision, by the rows of `rules/kernels.toml`."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from fp4audit.audit.model import ROLES
from fp4audit.data import load_rules
from fp4audit.errors import InputError
from fp4audit.kernels.names import function_name
from fp4audit.precision import BITS, MIXED, UNKNOWN
from fp4audit.wording import nearest

SCALINGS = ("block", "row-wise")
TAG_ROLES: dict[str, str] = load_rules("kernels")["tags"]
_PATTERN_KEYS = ("function", "match")
_GEMM_KEYS = ("precision", "scaling", "vocabulary")
_KEYS = (*_PATTERN_KEYS, "role", *_GEMM_KEYS, "tags")

# Besides element types, a vocabulary has words for how the elements are scaled.
_MICROSCALED = {
    ("fp4", "e4m3-scale"): "nvfp4",
    ("fp4", "e8m0-scale"): "mxfp4",
    ("fp8", "e8m0-scale"): "mxfp8",
}
_SCALES = {scale for _, scale in _MICROSCALED}
_NARROW = {"fp4", "fp6", "fp8"}


@dataclass(frozen=True)
class KernelClass:
    """What a kernel's name says. Only role "gemm" has a precision and a scaling."""

    role: str
    precision: str | None = None
    scaling: str | None = None
    tags: frozenset[str] = frozenset()
    # Two different narrow formats, such as MXFP4 x MXFP8. The precision is then the wider one.
    mixes_narrow_formats: bool = False

    @property
    def is_gemm(self) -> bool:
        """Whether it multiplies. An epilogue has the role of a GEMM, but does not."""
        return self.role == "gemm" and "epilogue" not in self.tags


_UNRECOGNISED = KernelClass("other", tags=frozenset({"unrecognised"}))


class Classifier:
    """Classifies kernels by the first signature that matches: `extra`, then the built-in ones."""

    def __init__(self, extra: Sequence[Mapping[str, object]] = ()) -> None:
        self._extra = _parse_rows(extra)
        self._known: dict[str, KernelClass] = {}

    def classify(self, name: str) -> KernelClass:
        if name not in self._known:
            self._known[name] = self.by_the_user(name) or self.built_in(name)
        return self._known[name]

    def by_the_user(self, name: str) -> KernelClass | None:
        return _first_match(self._extra, name) if self._extra else None

    def is_self_named(self, name: str) -> bool:
        """Whether its precision is only a word in a function's name, of no library's namespace."""
        function = function_name(name)
        found = next((each for each in _built_in() if each.apply(name, function)), None)
        is_word = found and found.vocabulary is _vocabulary("words") and not found.match.pattern
        return bool(is_word) and "::" not in function and self.by_the_user(name) is None

    @staticmethod
    def built_in(name: str) -> KernelClass:
        return _first_match(_built_in(), name) or _UNRECOGNISED


@dataclass(frozen=True)
class _Signature:
    function: re.Pattern[str]
    match: re.Pattern[str]
    result: KernelClass
    vocabulary: Mapping[str, re.Pattern[str]] | None

    def apply(self, name: str, function: str) -> KernelClass | None:
        if not (in_function := self.function.search(function)):
            return None
        if not (in_name := self.match.search(name)):
            return None
        if self.vocabulary is None:
            return self.result
        operands = " ".join(filter(None, in_function.groups() + in_name.groups()))
        words = {word for word, pattern in self.vocabulary.items() if pattern.search(operands)}
        mixes = len(words & _NARROW) > 1 and words <= {*_NARROW, *_SCALES, *SCALINGS}
        # The tensor cores widen both to 8 bits, where E8M0 is the only scale of a block.
        precision = _precision(words - _NARROW - {"e4m3-scale"} | {"fp8"} if mixes else words)
        scalings = (scaling for scaling in SCALINGS if scaling in words)
        scaling = next(scalings, self.result.scaling) if precision == "fp8" else None
        return replace(
            self.result, precision=precision, scaling=scaling, mixes_narrow_formats=mixes
        )


def _first_match(signatures: list[_Signature], name: str) -> KernelClass | None:
    function = function_name(name)
    return next(filter(None, (signature.apply(name, function) for signature in signatures)), None)


def _precision(words: set[str]) -> str:
    """The precision of a GEMM whose two operands are described by these words."""
    scales = words & _SCALES
    elements = words - scales - set(SCALINGS)
    if not elements or UNKNOWN in elements:
        return UNKNOWN
    if len(elements) > 1 or len(scales) > 1:
        return MIXED
    (element,) = elements
    if scales:
        return _MICROSCALED.get((element, scales.pop()), UNKNOWN)
    return element if element in BITS else UNKNOWN


@cache
def _built_in() -> list[_Signature]:
    return _parse_rows(load_rules("kernels")["kernel"])


@cache
def _vocabulary(name: str) -> dict[str, re.Pattern[str]]:
    words = load_rules("kernels")["vocabulary"][name]
    return {word: _compile(word, pattern) for word, pattern in words.items()}


def _parse_rows(rows: Sequence[Mapping[str, object]]) -> list[_Signature]:
    if isinstance(rows, str) or not isinstance(rows, Sequence):
        raise InputError("kernel signatures must be a list of tables")
    signatures = []
    for number, row in enumerate(rows, start=1):
        try:
            signatures.append(_parse_row(row))
        except InputError as error:
            raise InputError(f"kernel signature {number}: {error}") from None
    return signatures


def _parse_row(row: Mapping[str, object]) -> _Signature:
    if not isinstance(row, Mapping):
        raise InputError(f"expected a table, found {row!r}")
    for key in row:
        _choose("key", key, _KEYS)
    if not any(row.get(key) for key in _PATTERN_KEYS):
        raise InputError("needs a pattern in `match` or `function`")
    function, match = (_compile(key, row.get(key, "")) for key in _PATTERN_KEYS)

    gemm_keys = [key for key in _GEMM_KEYS if key in row]
    if "role" not in row and not gemm_keys:
        raise InputError("needs a `role` or a `precision`")
    role = _choose("role", row.get("role", "gemm"), ROLES)
    tags = _tags(row.get("tags", []), role)
    if role != "gemm":
        if gemm_keys:
            raise InputError(f"`{gemm_keys[0]}` is only for role gemm, not {role}")
        return _Signature(function, match, KernelClass(role, tags=tags), None)

    precision = _choose("precision", row.get("precision", UNKNOWN), (*BITS, MIXED, UNKNOWN))
    scaling = _choose("scaling", row["scaling"], SCALINGS) if "scaling" in row else None
    vocabulary = None
    if "vocabulary" in row:
        if "precision" in row:
            raise InputError("takes `precision` or `vocabulary`, not both")
        if not function.groups + match.groups:
            raise InputError("`vocabulary` needs a group in the pattern around the operand types")
        names = load_rules("kernels")["vocabulary"]
        vocabulary = _vocabulary(_choose("vocabulary", row["vocabulary"], names))
    return _Signature(function, match, KernelClass(role, precision, scaling, tags), vocabulary)


def _tags(tags: object, role: str) -> frozenset[str]:
    if not isinstance(tags, list | tuple):
        raise InputError(f"`tags` must be a list, found {tags!r}")
    for tag in tags:
        if (owner := TAG_ROLES[_choose("tag", tag, TAG_ROLES)]) != role:
            raise InputError(f"tag {tag!r} is only for role {owner}, not {role}")
    return frozenset(tags)


def _choose(what: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"unknown {what} {value!r}; the nearest is {nearest(str(value), choices)!r} "
            f"(of {', '.join(choices)})"
        )
    return value


def _compile(key: str, pattern: object) -> re.Pattern[str]:
    if not isinstance(pattern, str):
        raise InputError(f"`{key}` must be a string, found {pattern!r}")
    if "\n" in pattern:  # line breaks and indentation only lay out a long pattern
        pattern = "".join(line.lstrip() for line in pattern.splitlines())
    try:
        return re.compile(pattern, re.IGNORECASE)
    except (re.error, OverflowError) as error:
        raise InputError(f"`{key}` is not a regular expression: {error}") from None
