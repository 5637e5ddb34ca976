"""Keeps folders and secrets out of the text that goes into an audit."""

import re
import shlex

_FOLDERS = re.compile(r"(?<![\w.:/])/(?:[^\s/'\"]+/)+")
_SECRET_NAME = re.compile(r"(token|secret|password|passwd|credentials?|auth|key)$", re.I)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]+@")


def without_paths(text: str) -> str:
    return _URL_CREDENTIALS.sub("", _FOLDERS.sub("", text))


def shareable_command(command: list[str]) -> str:
    words = []
    hide_next = False
    # A shell's -c argument holds many words.
    for word in (word for argument in command for word in argument.split()):
        name, equals, _ = word.partition("=")
        is_secret = bool(_SECRET_NAME.search(name))
        if hide_next:
            word = "REDACTED"
        elif is_secret and equals:
            word = f"{name}=REDACTED"
        hide_next = is_secret and not equals and name.startswith("-")
        words.append(without_paths(word))
    return shlex.join(words)
