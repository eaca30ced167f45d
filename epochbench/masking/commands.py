"""Finds the secrets among a command's arguments."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from epochbench.masking.names import could_be_a_credential, is_doubtful, is_secret, is_switch
from epochbench.masking.output import MASK, URL_PASSWORD, secrets_in_environment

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
        URL_PASSWORD,
        r"://(?P<secret>[\w-]{20,})@",  # a token in place of a user's name
        r"https?://(?P<secret>[\w-]{8,})@",
        r"\s(?:-u|--user)[ =]?[\w.@-]+:(?P<secret>[^\s'\"]+)",  # as curl takes it
        r"(?:^|=)[\w.-]+:(?P<secret>[^\s/]+)@[\w-]+(?:\.[a-z]|\.\d+\.\d+\.|:\d|\()",  # no scheme
        r"jdbc:oracle:\w+:\w+/(?P<secret>[^\s@]+)@",
        r"(?:hooks\.slack\.com/\w+|/api/webhooks)/(?P<secret>[\w/-]+)",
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
    doubtful: list[str] = field(default_factory=list)  # those of them that may be settings

    @property
    def work(self) -> tuple[str, ...]:
        """What tells one run from another. It is for a digest, and never shown."""
        return *self.arguments, *self.doubtful

    def note(self, secret: str, name: str | None = None) -> None:
        if secret != MASK:
            self.secrets.append(secret)
        if name and is_doubtful(name, secret):
            self.doubtful.append(secret)


def mask_arguments(arguments: Sequence[str]) -> Masked:
    masked, name = Masked(), ""
    from_environment = secrets_in_environment()
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        user, colon, password = argument.partition(":")
        is_value = _is_value_of(name, argument)
        if is_value and is_secret(name, argument):
            masked.note(argument, name)
            masked.arguments.append(MASK)
            if name.endswith("s"):  # such as --api-keys, which takes several
                continue
        elif _FLAG.fullmatch(flag) and equals and is_secret(flag, value):
            masked.note(value, flag)
            masked.arguments.append(f"{flag}={MASK}")
        elif is_value and name in ("-u", "--user") and colon and not password.startswith("//"):
            masked.note(password)
            masked.arguments.append(f"{user}:{MASK}")
        else:
            masked.arguments.append(_mask_within(argument, from_environment, masked))
        name = argument if _is_name(argument) else ""
    return masked


def mask_command(command: str) -> str:
    """A command as a shell would split it. It is returned as it is if it holds no secret."""
    masked = mask_arguments(_split(command))
    return shlex.join(masked.arguments) if masked.secrets else command


def secrets_in_command(command: str) -> list[str]:
    return mask_arguments(_split(command)).secrets


def _is_name(argument: str) -> bool:
    return bool(_FLAG.fullmatch(argument) or _SETTING.fullmatch(argument))


def _is_value_of(name: str, argument: str) -> bool:
    if is_switch(name) or _FLAG.fullmatch(argument.partition("=")[0]):
        return could_be_a_credential(argument)
    return True


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:  # a quote is not closed
        return command.split()


def _mask_within(argument: str, known: Sequence[str], masked: Masked) -> str:
    """Masks parts of an argument, and notes those parts in `masked`."""
    command = re.sub(r"^--[\w-]+=", "", argument)
    words = _split(command)
    if len(words) > 1 and any(map(_is_name, words)):  # a command, as after --script
        inner = mask_arguments(words)
        if inner.secrets:
            masked.secrets += inner.secrets
            masked.doubtful += inner.doubtful
            return argument.removesuffix(command) + shlex.join(inner.arguments)
    for secret in known:
        if secret in argument:
            masked.note(secret)
            argument = argument.replace(secret, MASK)
    for pattern in _PATTERNS:
        for match in reversed(list(pattern.finditer(argument))):
            masked.note(match["secret"])
            argument = _cut(argument, match)
    position = 0
    while assignment := _ASSIGNMENT.search(argument, position):
        position = assignment.end()
        value = _QUOTED.match(argument, position) or _UNQUOTED.match(argument, position)
        assert value
        is_masked = value["secret"].startswith(MASK) or value["secret"].endswith(f" {MASK}")
        if not is_masked and is_secret(assignment["name"], value["secret"]):
            masked.note(value["secret"], assignment["name"])
            argument = _cut(argument, value)
    return argument


def _cut(argument: str, match: re.Match[str]) -> str:
    return argument[: match.start("secret")] + MASK + argument[match.end("secret") :]
