"""One reader for each input format; those of profilers give a `Trace`."""

from fp4audit.errors import InputError

SQLITE_MAGIC = b"SQLite format 3\0"


class UnrelatedFileError(InputError):
    """The file is of no format that can be judged, as opposed to a damaged one."""
