"""Tells from a storage client's arguments whether it would change a store."""

import re
from itertools import pairwise

from fp4audit.guard.orders import RemoteRules

_OPTION = re.compile("-.")
_REMOTE = re.compile(r"[\w.-]+:")  # s3://bucket, or rclone's name:folder


def changing_command(arguments: list[str], rules: RemoteRules) -> str | None:
    """Its word for the change, such as `cp`. None if it only reads the store."""
    known = {*rules["copying"], *rules["changing"]}
    if (command := next(filter(known.__contains__, arguments), None)) is None:
        return None
    if command in rules["changing"]:
        return command
    words = [
        word
        for before, word in pairwise(arguments[arguments.index(command) :])
        if not before.startswith("--endpoint")
    ]
    remote = [index for index, word in enumerate(words) if _REMOTE.match(word)]
    if not remote:
        return None
    # A word after an option may be its value, so only these show that the target is local.
    following = words[remote[-1] + 1 :]
    is_followed = bool(following) and not _OPTION.match(following[0])
    is_only_source = remote == [0] and not all(map(_OPTION.match, following))
    return None if is_followed or is_only_source else command
