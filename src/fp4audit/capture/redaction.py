"""Keeps folders and secrets out of the text that goes into an audit."""

import os
import re
import shlex
from collections.abc import Iterable
from functools import lru_cache

HIDDEN = "REDACTED"
_FOLDERS = re.compile(r"(?<![\w.:/])/(?:[^\s/'\"]+/)+|(?<=file://)/(?:[^\s/'\"]+/)+")
# These two see a name as lower-case words joined by "_".
_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|auth|authorization|cookie|key|signature"
    r"|(^|_)(pwd|pat|sig|creds|dsn|jwt|webhook(_url)?|api_keys|key_id)|(db|user|smtp|ftp)_pass"
    r"|^pass$)(_?(\d+|value|b64|base64))?$"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)((eos|bos|eod|pad|unk|sep|cls|mask|per|stop|start|end|image|next)_token"
    r"|(json|input|output|text|label|sort|metric|prompt|dispatch)_key)$"
)
_VALUE = (
    r"""\\"[^"]*"|"(?:\\.|[^"\\])*"|'[^']*'|\[[^\]]*\]|\{[^}]*\}|(?:(?:Bearer|Basic|Token) +)?\S+"""
)
# A lookahead, since a value may hold the next name: --set=wandb.api_key=...
_NAMED_VALUE = re.compile(
    rf"""(?<![\w.-])(?P<name>[\w.-]+)
    (?=(?P<joint>\\?["']?\]?\s*(?:=>?|:(?!:)|%3D)\s*|["'],\s*|\s+(?:is\s+)?)(?P<value>{_VALUE}))""",
    re.VERBOSE,
)
_LOOKS_GENERATED = re.compile(r"""["'].*|(?=.*\d)(?=.*[A-Za-z]).{6,}""")
# Secrets that their place or their own shape gives away, each in the first group.
_UNNAMED = [
    re.compile(pattern)
    for pattern in (
        r"://((?:[^\s/:@]*:(?!\d+/)[^\s'\"]*|[^\s/]+)@)",
        r"\bBearer +([\w.~+/=-]+)",
        r"(?:^|\s)(?:-u|--user)[ =][^\s:]+:(\S+)",
        r"\b(?:wandb login(?: --\S+)*|sshpass -p|login\b.{0,80}? -p) +(\S+)",
        r"(?:hooks\.slack\.com/services|/api/webhooks)/(\S+)",
        r"\b((?:hf_|gh[pousr]_|AKIA|ASIA|AIza)[A-Za-z0-9]{16,}[\w-]*)",
        r"\b((?:sk-|nvapi-|glpat-|xox[abps]-|github_pat_|wandb_v1_)[\w-]{16,})",
        r"\b(eyJ[\w-]+\.[\w-]+\.[\w-]+|[0-9a-f]{40}\b)",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY.*)",
    )
]
# A shorter value, such as "1" or "true", is hidden only beside its name.
_SHORTEST_KNOWN = 6


def without_paths(text: str, command: Iterable[str] = ()) -> str:
    """Without secrets too: those that show as such, the environment's, and the command's."""
    known = {*_secrets_of_environment(), *_secrets_of_command(list(command))}
    spans = _secret_spans(text) + [
        match.span()
        for secret in known
        if len(secret) >= _SHORTEST_KNOWN and secret in text
        for match in re.finditer(re.escape(secret), text)
    ]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], "" if text[end - 1] == "@" else HIDDEN]
        done = max(done, end)
    return _FOLDERS.sub("", "".join(pieces) + text[done:])


def shareable_command(command: list[str]) -> str:
    # Undecodable bytes could not be stored. A shell's -c argument holds many words.
    text = without_paths(" ".join(_secrets_quoted(command)), command)
    return shlex.join(text.encode(errors="replace").decode().split())


@lru_cache(4096)
def _is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]+", "_", name.strip("-.")).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def _secret_spans(text: str) -> list[tuple[int, int]]:
    spans = [match.span(1) for pattern in _UNNAMED for match in pattern.finditer(text)]
    for match in _NAMED_VALUE.finditer(text):
        name, joint, value = match.groups()
        if re.search("[=:%]", joint):
            is_its_value = True
        elif name.startswith("-"):
            is_its_value = not value.startswith("--")
        else:  # prose: "bad token abc123", but not "the token is missing"
            is_its_value = "," not in joint and bool(_LOOKS_GENERATED.fullmatch(value))
        if is_its_value and _is_secret_name(name):
            spans.append(match.span("value"))
    return spans


def _secrets_quoted(command: list[str]) -> Iterable[str]:
    """The arguments, with a secret that holds spaces marked as one value."""
    for before, argument in zip(["", *command], command, strict=False):
        name, equals, value = argument.partition("=")
        if " " in argument and re.fullmatch(r"-[\w.-]+", before) and _is_secret_name(before):
            yield _quoted(argument)
        elif " " in value and re.fullmatch(r"-[\w.-]+|[\w.]*[a-z]", name) and _is_secret_name(name):
            yield f"{name}{equals}{_quoted(value)}"
        else:
            yield argument


def _quoted(value: str) -> str:
    return "'" + value.replace("'", "") + "'"


def _secrets_of_command(command: list[str]) -> list[str]:
    text = " ".join(_secrets_quoted(command))
    found = [text[start:end].strip("\\\"'@") for start, end in _secret_spans(text)]
    return [*found, *(re.split(r"[ :]", secret)[-1] for secret in found)]


def _secrets_of_environment() -> list[str]:
    named = (value for name, value in os.environ.items() if _is_secret_name(name))
    return [value for value in named if not value.startswith("/")]  # PWD, or a key's file
