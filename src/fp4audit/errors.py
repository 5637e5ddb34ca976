"""The errors that are the user's to mend."""

USAGE_ERROR, INTERRUPTED = 2, 3  # exit codes


class InputError(Exception):
    """Wrong usage, or a file that cannot be read. The message names the cause and the next step."""


class UnrelatedFileError(InputError):
    """The file is of no format that can be judged, as opposed to a damaged one."""
