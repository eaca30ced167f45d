"""Finds the secrets among a command's arguments."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from epochbench.masking.names import is_secret, is_switch
from epochbench.masking.output import MASK, secrets_in_environment

_TOKENS = (
    r"hf_(?=[A-Za-z]*\d|[a-z]*[A-Z]|[a-z]{24})[A-Za-z\d]{8,}",  # but not hf_datasets
    r"api_org_[A-Za-z\d]{8,}",
    r"gh[pousr]_[A-Za-z\d]{8,}",
    r"github_pat_\w{8,}",
    r"gl(?:pat|dt|rt)-[\w-]{8,}",
    r"sk-(?=[\w-]*[\dA-Z]|[a-z]{20})[\w-]{8,}",
    r"[sr]k_(?:live|test)_\w{8,}",
    r"xox[a-z]-[\w-]{8,}",
    r"A[KS]IA[A-Z\d]{12,}",
    r"AIza[\w-]{16,}",
    r"ya29\.[\w.-]{16,}",
    r"eyJ[\w-]{16,}={0,2}(?:\.[\w-]+){0,2}",  # a JWT, or Neptune's token
    r"(?:wandb_v1_|nvapi-|pypi-|xai-|gsk_|r8_|npm_|dop_v1_|dckr_pat_|KGAT_)[\w-]{16,}",
    r"dapi[\da-f]{32}",
)
# In each of these, the group `secret` is masked whatever the argument's name.
_PATTERNS = tuple(
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*KEY-----|\Z))",
        # A URL's password may hold an unescaped / or @. Digits and a slash are a port.
        r"://[^/\s:]*:(?!\d+/)(?P<secret>[^\s@\"]+(?:@[^\s@/\"]*)*)@",
        r"://(?P<secret>[\w-]{20,})@",  # a token in place of a user's name
        r"(?:^|=)[\w.-]+:(?P<secret>[^\s/]+)@[\w-]+(?:\.[a-z]|\.\d+\.\d+\.|:\d|\()",  # no scheme
        r"(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks)/(?P<secret>[\w/-]+)",
        r"\b(?:Bearer|Authorization: *\w+) +(?P<secret>[\w.~+/=-]+)",
        rf"(?<![A-Za-z\d_-])(?P<secret>{'|'.join(_TOKENS)})(?![\w/-]|\.\w)",
    )
)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
# yacs and detectron2 take settings as pairs, such as MODEL.TOKEN VALUE.
_SETTING = re.compile(r"[A-Z][A-Z\d]*([._][A-Z\d]+)+|[a-z_]\w*(\.[a-z_]\w*)+")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)\\?["']?\s*[=:]\s*""")
_QUOTED = re.compile(r"""(\\?["'])(?P<secret>(?:\\.|[^\\])*?)\1""", re.DOTALL)
# Up to the next setting in a list, a query or a connection string, or to the closing bracket.
_UNQUOTED = re.compile(
    r"""(?P<secret>.*?)(?=[,;&\s]\s*["']?[\w. -]+["']?[=:]|[;}]*\Z)""", re.DOTALL
)


@dataclass
class Masked:
    arguments: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)


def mask_arguments(arguments: Sequence[str]) -> Masked:
    masked, name = Masked(), ""
    from_environment = secrets_in_environment()
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if _FLAG.fullmatch(flag) and equals and is_secret(flag, value):
            masked.secrets.append(value)
            masked.arguments.append(f"{flag}={MASK}")
        elif not _FLAG.fullmatch(flag) and is_secret(name, argument):
            masked.secrets.append(argument)
            masked.arguments.append(MASK)
        else:
            masked.arguments.append(_mask_within(argument, from_environment, masked.secrets))
        name = argument if _names_the_next(argument) else ""
    masked.secrets = [secret for secret in masked.secrets if secret != MASK]
    return masked


def mask_command(command: str) -> str:
    """A command as a shell would split it. It is returned as it is if it holds no secret."""
    masked = mask_arguments(_split(command))
    return shlex.join(masked.arguments) if masked.secrets else command


def secrets_in_command(command: str) -> list[str]:
    return mask_arguments(_split(command)).secrets


def _names_the_next(argument: str) -> bool:
    is_name = _FLAG.fullmatch(argument) or _SETTING.fullmatch(argument)
    return bool(is_name) and not is_switch(argument)


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:  # a quote is not closed
        return command.split()


def _mask_within(argument: str, known: Sequence[str], secrets: list[str]) -> str:
    """Masks parts of an argument, and adds those parts to `secrets`."""
    command = re.sub(r"^--[\w-]+=", "", argument)
    words = _split(command)
    if len(words) > 1 and any(map(_names_the_next, words)):  # a command, as after --script
        inner = mask_arguments(words)
        if inner.secrets:
            secrets += inner.secrets
            return argument.removesuffix(command) + shlex.join(inner.arguments)
    for secret in known:
        if secret in argument:
            secrets.append(secret)
            argument = argument.replace(secret, MASK)
    for pattern in _PATTERNS:
        for match in reversed(list(pattern.finditer(argument))):
            argument = _cut(argument, match, secrets)
    position = 0
    while assignment := _ASSIGNMENT.search(argument, position):
        position = assignment.end()
        value = _QUOTED.match(argument, position) or _UNQUOTED.match(argument, position)
        assert value
        is_masked = value["secret"].startswith(MASK) or value["secret"].endswith(f" {MASK}")
        if not is_masked and is_secret(assignment["name"], value["secret"]):
            argument = _cut(argument, value, secrets)
    return argument


def _cut(argument: str, match: re.Match[str], secrets: list[str]) -> str:
    secrets.append(match["secret"])
    return argument[: match.start("secret")] + MASK + argument[match.end("secret") :]
