"""The most that fp4audit takes of each size that a user can give. docs/limits.md lists them."""

from pathlib import Path

from fp4audit.errors import InputError

MIB, GIB = 1 << 20, 1 << 30

# A job
WORLD_SIZE = 1 << 20
REHEARSED_RANKS = 4096
STEPS = 100_000  # of warm-up, and measured

# Settings
SETTINGS_BYTES = MIB
SETTINGS_ITEMS = 100_000  # keys, their dotted parts, tables and lists
KEY_PARTS = 32
BARE_WORD_CHARACTERS = 1000  # a key or a number without quotes
PATTERNS = 10_000
PATTERN_CHARACTERS = 10_000
PATTERN_WILDCARDS = 16  # stars and braces together
PATTERN_RANGE = 10_000
SIGNATURES = 1000

# Files to judge
AUDIT_BYTES = 16 * GIB
RUN_FILE_BYTES = 256 * MIB  # a run's manifest
WATCH_FILE_BYTES = 512 * MIB  # a campaign's state, or one look, unpacked
LINE_BYTES = 32 * MIB  # one event of a run's record, or one value of a JSON trace
TABLE_ROWS, TABLE_BYTES = 100_000, 32 * MIB
# Real traces pack 5 to 80 times; a file made to fill a disk packs a thousand times and more.
UNPACKED_RATIO, UNPACKED_ALWAYS_BYTES, UNPACKED_BYTES = 200, 256 * MIB, 64 * GIB
ARCHIVE_MEMBERS = 100_000
ARCHIVE_DEPTH = 3
DOCTOR_ARCHIVE_BYTES = 256 * MIB
KERNEL_NAME_BYTES = MIB

# bench
BENCH_FILE_BYTES = 64 * MIB
BENCH_SIZE = 10**12 - 1
BENCH_SHAPES = 10_000
BENCH_ROUNDS = 1000


def require_at_most(count: int, limit: int, what: str) -> None:
    """Refuses a count past its limit. `what` names it after its place: "a.toml: patterns"."""
    if count > limit:
        raise InputError(f"{what}: {count:,} is past the limit of {limit:,}")


def require_small_file(path: Path, limit: int, kind: str) -> None:
    if path.stat().st_size > limit:
        raise too_large(path, limit, kind)


def read_small_file(path: Path, limit: int, kind: str) -> bytes:
    """A file's bytes, unless there are more than `limit`. It may be a pipe that never ends."""
    require_small_file(path, limit, kind)
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise too_large(path, limit, kind)
    return data


def too_large(place: object, limit: int, kind: str) -> InputError:
    return InputError(f"{place}: too large, past the limit of {in_units(limit)} for {kind}")


def in_units(size: int) -> str:
    return f"{size // GIB} GiB" if size >= GIB else f"{size // MIB} MiB"
