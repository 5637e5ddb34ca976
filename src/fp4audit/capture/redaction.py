"""Finds secrets in text, and keeps them and folders out of what is saved."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator

from fp4audit.capture.secret_names import STEMS, Secrecy, secrecy_of

HIDDEN = "REDACTED"
Span = tuple[int, int]

_FOLDERS = re.compile(r"(?<![\w.:/])/(?:[^\s/'\"]+/)+|(?<=file://)/(?:[^\s/'\"]+/)+")
_NAME = re.compile(r"[A-Za-z_-][\w.-]*")
# Dots lead to the value in Megatron's list of its arguments, a bar in a table, and > in XML.
_VALUE_AFTER_NAME = re.compile(
    r"""(?x) (?:\x1b\[[0-9;]*m)*
    (?: (?P<assigned> \\?["']?\]?[ \t]*(?:=>?|:(?!:)|%3D)[ \t]* | [ \t]+\.{3,}[ \t]+
        | >(?=[^\s<]{1,4000}</) )
      | (?P<listed> ["'],[ \t]* ) | (?P<cell> [ \t]+[|│┃][ \t]+ ) | [ \t]+(?:is[ \t]+)? )
    (?:\x1b\[[0-9;]*m)*
    (?P<value> \\"[^"\n]{0,4000}" | "(?:\\.|[^"\\\n]){0,4000}" | '[^'\n]{0,4000}'
      | \[[^\]]{0,1000}\] | \{[^}]{0,1000}\} | (?:(?:Bearer|Basic|Token)\ +)?[^\s\0]{1,4000} )"""
)
# One more value of a flag: no flag, shell operator, assignment or script.
_FURTHER_VALUE = re.compile(
    r"""(?x) (?: (?<=["']),[ \t]* | [ \t]+ )
    (?! ["']?(?:-|[\w.]+=[^=\s"']|[^\s"']{0,200}\.(?:py|sh|json|toml|ya?ml)\b|\d?[<>]) )
    (?P<value> "[^"\n]{0,4000}" | '[^'\n]{0,4000}' | [^\s\0|&;]{1,4000} )"""
)
# Under `set -x`, dash does not quote a value with spaces.
_TRACED_EXPORT = re.compile(r"\+ (?:export|readonly)( [^\r\n]*)")
_EXPORTED = re.compile(r" (\w+)=(.+?)(?= \w+=|$)")
_LOOKS_GENERATED = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).{6,}")
_LOOKS_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]{9,}")
_NOTHING = re.compile(rf"(?i)(none|null|true|false|{HIDDEN}|''|\"\")[,;)}}]*")
_SMALL_NUMBER = re.compile(r"-?(\d{1,5}|\d*\.\d+(e[+-]?\d+)?)[,;)}]*")
# Ending at the next URL keeps a line of many from being scanned anew for each.
_IN_URL = r"(?:(?!://)[^\s'\"]){0,4000}"
# Secrets that their place or their own shape gives away, each in the first group.
_UNNAMED = [
    re.compile(pattern)
    for pattern in (
        rf"://((?:[^\s/:@]{{0,500}}:(?!\d+/){_IN_URL}(?:://{_IN_URL})?|[^\s/]{{1,4000}})@)",
        r"Bearer +([\w.~+/=-]+)",
        r"-(?:(?<!\S-)u|(?<!\S-)-user)[ =][^\s:]+:(\S+)",
        r"wandb login(?: --\S+)* +(\S+)",
        r"sshpass -p +(\S+)",
        r"login\b.{0,80}? -p +(\S+)",
        r"hooks\.slack\.com/services/(\S+)",
        r"/api/webhooks/(\S+)",
        r"\b((?:hf_|gh[pousr]_|AKIA|ASIA|AIza)[A-Za-z0-9]{16,}[\w-]*"
        r"|(?:sk-|nvapi-|glpat-|xox[abps]-|github_pat_|wandb_v1_)[\w-]{16,}"
        r"|(?<!-)eyJ[\w-]+\.[\w-]+\.[\w-]+|[0-9a-f]{40}\b)",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY(?:.{0,8000}?PRIVATE KEY[A-Z ]*-----|.{0,8000}))",
    )
]
_PASSES = ("forward ", "Forward ", "backward ", "Backward ")
# A shorter value, such as "1" or "true", is hidden only beside its name.
_SHORTEST_KNOWN = 6


def without_paths(text: str, command: Iterable[str] = (), secrets: Iterable[str] = ()) -> str:
    """Removes folders and secrets: these, those that show as such, and the known ones."""
    return _FOLDERS.sub("", without_secrets(text, {*known_secrets(command), *secrets}))


def without_secrets(text: str, known: Iterable[str]) -> str:
    return hide(text, secret_spans(text, known), 0, len(text))


def shareable_command(command: list[str]) -> str:
    # Undecodable bytes could not be stored. A shell's -c argument holds many words.
    text = without_paths(" ".join(_secrets_quoted(command)), command)
    return shlex.join(text.encode(errors="replace").decode().split())


def known_secrets(command: Iterable[str] = ()) -> set[str]:
    """The secrets of the environment and of this command, to hide wherever they stand."""
    text = " ".join(_secrets_quoted(list(command)))
    found = [_bare(text[start:end]) for start, end in secret_spans(text)]
    found += [re.split(r"[ :]", secret)[-1] for secret in found]
    for name, value in os.environ.items():
        is_path = value.startswith("/") and os.path.lexists(value)  # PWD, or a key's file
        if not is_path and _is_secret(secrecy_of(name), value):
            found += [value, *(line for line in value.splitlines() if _is_distinctive(line))]
        elif "@" in value:
            found += [match[1][:-1].partition(":")[2] for match in _UNNAMED[0].finditer(value)]
    return {secret for secret in found if len(secret) >= _SHORTEST_KNOWN}


def secret_spans(text: str, known: Iterable[str] = ()) -> list[Span]:
    spans = [match.span(1) for pattern in _UNNAMED for match in pattern.finditer(text)]
    spans += [span for _, span in _named_values(text)]
    for secret in filter(text.__contains__, known):
        spans += [match.span() for match in re.finditer(re.escape(secret), text)]
    return spans


def named_secrets(text: str) -> Iterator[str]:
    """The values of secrets' names that are unlike any ordinary word, and so can be looked for."""
    for name, (start, end) in _named_values(text):
        value = _bare(text[start:end])
        is_variable = name.isupper() and name not in ("PWD", "OLDPWD")
        is_path = value.startswith("/") and os.path.lexists(value)
        is_sure = is_variable or (secrecy_of(name) is Secrecy.CERTAIN and _is_distinctive(value))
        if len(value) >= _SHORTEST_KNOWN and not is_path and is_sure:
            yield value


def hide(text: str, spans: Iterable[Span], begin: int, stop: int) -> str:
    """`text[begin:stop]` without these spans. A URL's user and password leave no mark."""
    pieces, done = [], begin
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if done <= start < stop:
            is_of_url = text[end - 1] == "@" and text.endswith("://", 0, start)
            pieces += [text[done:start], "" if is_of_url else HIDDEN]
        if start < stop:
            done = max(done, end)
    return "".join(pieces) + text[done:stop]


def _names_with_a_stem(text: str) -> Iterator[re.Match[str]]:
    lower = text.encode("ascii", "replace").lower().decode()  # str.lower may change the length
    done = 0
    while stem := STEMS.search(lower, done):
        names = _NAME.finditer(text, max(done, text.rfind(" ", done, stem.start())))
        named = next(name for name in names if name.end() > stem.start())
        yield named
        done = named.end()


def _further_values(text: str, flag: str, start: int) -> Iterator[Span]:
    """The values after a flag's first. Unless its name is a plural, they must look like keys."""
    takes_many = re.search(r"(?i)[^s]s$", flag) and secrecy_of(flag) is Secrecy.CERTAIN
    while further := _FURTHER_VALUE.match(text, start):
        if not (takes_many or _LOOKS_LIKE_A_KEY.fullmatch(_bare(further["value"]))):
            return
        yield further.span("value")
        start = further.end()


def _named_values(text: str) -> Iterator[tuple[str, Span]]:
    for named in _names_with_a_stem(text):
        if (secrecy := secrecy_of(name := named[0][-200:])) is Secrecy.NONE:
            continue
        if name == "pass" and text.endswith(_PASSES, 0, named.start()):
            continue
        if not (after := _VALUE_AFTER_NAME.match(text, named.end())):
            continue
        value = after["value"]
        if after["assigned"]:
            is_its_value = not (name in ("PWD", "OLDPWD") and value.lstrip("'\"").startswith("/"))
        elif after["cell"]:  # a table's head, or a progress line, has other words there
            is_its_value = secrecy is Secrecy.CERTAIN and _is_distinctive(value)
        elif name.startswith("-"):
            is_its_value = not value.startswith("--")
        else:  # prose: "bad token abc123", but not "the token is missing"
            is_marked = value.startswith(("'", '"')) or _LOOKS_GENERATED.fullmatch(value)
            is_its_value = bool(is_marked) and not after["listed"]
        if is_its_value and _is_secret(secrecy, value):
            yield name, after.span("value")
            if name.startswith("-") and not after["assigned"]:
                yield from ((name, span) for span in _further_values(text, name, after.end()))
    for line in _TRACED_EXPORT.finditer(text):
        for export in _EXPORTED.finditer(text, *line.span(1)):
            if _is_secret(secrecy_of(export[1]), export[2]):
                yield export[1], export.span(2)


def _is_secret(secrecy: Secrecy, value: str) -> bool:
    if secrecy is Secrecy.POSSIBLE:
        return bool(_LOOKS_LIKE_A_KEY.fullmatch(_bare(value)))
    if secrecy is Secrecy.NONE or _NOTHING.fullmatch(value):
        return False
    return secrecy is Secrecy.CERTAIN or not _SMALL_NUMBER.fullmatch(value)


def _is_distinctive(value: str) -> bool:
    return bool(_LOOKS_GENERATED.fullmatch(value)) or len(value) >= 2 * _SHORTEST_KNOWN


def _bare(value: str) -> str:
    return value.rstrip(",;)").strip("\\\"'@")


def _secrets_quoted(command: list[str]) -> Iterable[str]:
    """The arguments, with a secret that holds spaces marked as one value."""
    for before, argument in zip(["", *command], command, strict=False):
        name, equals, value = argument.partition("=")
        if " " in argument and _names_a_secret(r"-[\w.-]+", before):
            yield _quoted(argument)
        elif " " in value and _names_a_secret(r"-[\w.-]+|[\w.]*[a-z]", name):
            yield f"{name}{equals}{_quoted(value)}"
        else:
            yield argument


def _names_a_secret(form: str, name: str) -> bool:
    return bool(re.fullmatch(form, name)) and secrecy_of(name) in (Secrecy.LIKELY, Secrecy.CERTAIN)


def _quoted(value: str) -> str:
    return "'" + value.replace("'", "") + "'"
