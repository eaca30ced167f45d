"""Decides from a setting's name and value whether it is a secret.

Both mistakes cost something. A missed secret leaks, and a masked `--label-key` would make two
different runs look like the same work. So a doubtful one is masked, and still counts as work.
"""

import re


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_PASSWORDS = _set("password passwords passwd passphrase pwd pw secret secrets")
_CREDENTIALS = _set(
    "auth authorization bearer cookie credential credentials creds jwt pat sas sig webhook"
)
# These are secret only after one of _ISSUERS, or with a value that looks random.
_AMBIGUOUS = _set("key keys pass tokens signature")
_ISSUERS = _set(
    "access account admin amz anthropic api app auth aws azure bearer bot client comet database db "
    "decryption deploy encryption ftp gcp gemini github gitlab google hf hub huggingface kaggle "
    "licence license login mail master mlflow mongo mysql neptune oauth openai pg postgres private "
    "proxy redis refresh registry root s3 secret service session signing slack smtp sql ssh "
    "storage subscription user wandb"
)
# As in --pad-token and --label-key: a part of the model or the data.
_OF_TRAINING = _set(
    "add audio begin blank bos cache class cls context doc end eod eom eos eot extra "
    "fill first image img initializer input instance label last loss mask masked max metric "
    "middle min modifier n new next num pad padding pause per placeholder pool pooling prefix "
    "prompt query register response sep separator sort sos special split start stop suffix target "
    "task text think trigger unk unknown video vision"
)
_OF_DATA = _set("data dataset")  # data.key names a column, and data.token opens the data
# As in --password-file: where a secret is, or something about it.
_ABOUT_A_SECRET = _set(
    "arn column dim dir env file files folder id len length mode name path size type var"
)
_SWITCHES = _set("ask disable enable no prompt require skip use with without")
_NO_VALUE = _set("true false yes no on off none null")
_FILE = re.compile(r".+\.(json|ya?ml|toml|txt|pem|key|ini|cfg|env)")
_PATH_OR_FRACTION = re.compile(r"[\w./-]+/[\w.-]+\.[a-z]\w{0,6}|\d?\.\d+")
_PATH = re.compile(r"[~.]?(/[a-z\d_.-]+){2,}")
_PLAIN_WORDS = re.compile(r"[a-z]{1,12}([_-][a-z]{1,12})*")
_VOCABULARY = re.compile(r"<.*>|\[.*\]|-?\d{1,5}")  # a token of a tokenizer, or its number
_RUN_TOGETHER = re.compile(r"(.+?)(password|passwd|pass|secret|token|key|pwd)")


def is_secret(name: str, value: str) -> bool:
    words = _words(name)
    if not words or not value or value.lower() in _NO_VALUE:
        return False
    last, before = words[-1], words[-2] if len(words) > 1 else None
    if _PASSWORDS.intersection(words):
        return last not in _ABOUT_A_SECRET
    if _FILE.fullmatch(value) or _PATH_OR_FRACTION.fullmatch(value):
        return False
    if last in _CREDENTIALS or (last == "login" and before in _ISSUERS):
        return True
    if words[-3:] == ["access", "key", "id"]:
        return True
    if before in _OF_TRAINING or (before in _OF_DATA and last == "key"):
        return False
    if last == "token":
        return before in _ISSUERS or not _VOCABULARY.fullmatch(value)
    if last in _AMBIGUOUS:
        stands_alone = _words(name.rpartition(".")[2]) in (["key"], ["pass"])
        is_text = not _VOCABULARY.fullmatch(value)
        return (stands_alone and is_text) or before in _ISSUERS or _looks_random(value)
    if "token" in words or "key" in words:  # as in --token-hf
        return bool(_ISSUERS.intersection(words)) and last not in _ABOUT_A_SECRET
    return last in _ISSUERS and _looks_random(value)


def is_doubtful(name: str, value: str) -> bool:
    """Of a secret: whether it may be a setting, as in `--key text` or `--pass forward`."""
    words = _words(name)
    if _PATH.fullmatch(value):
        return True  # as in --ssh-key ~/.ssh/id_rsa
    if words == ["token"] or (_PASSWORDS | _ISSUERS).intersection(words):
        return False
    return bool(_PLAIN_WORDS.fullmatch(value))


def could_be_a_credential(value: str) -> bool:
    """For a value that follows what may be a switch, or that begins like an option."""
    is_one_word = re.fullmatch(r"-?\w[\w+=-]{7,}", value)
    return bool(is_one_word and re.search(r"\d|[a-z][A-Z]", value))


def is_secret_file(name: str) -> bool:
    """Such as `token`, `db_password.txt` and `secrets.yaml`."""
    stem, _, suffix = name.partition(".")
    return suffix in ("", "txt", "json", "yaml", "yml", "toml") and is_secret(stem, "anything")


def is_switch(name: str) -> bool:
    """Such as --use-auth-token, where the next word is not its value."""
    return next(iter(_words(name)), None) in _SWITCHES


def _words(name: str) -> list[str]:
    """`--hfToken`, `hf.token`, `HF_TOKEN2` and `hftoken` all give `hf` and `token`."""
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", name).lower()
    words: list[str] = []
    for word in re.findall(r"s3|[a-z]+", spaced):
        parts = _RUN_TOGETHER.fullmatch(word)
        if parts and (parts[1] in _ISSUERS or parts[2] in _PASSWORDS):
            words += parts.groups()
        else:
            words.append(word)
    return words


def _looks_random(value: str) -> bool:
    """It has a long run of letters and digits, which no name of a column or a metric has."""
    runs = re.findall(r"[A-Za-z\d]{16,}", value)
    is_uuid = re.fullmatch(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", value, re.IGNORECASE)
    return bool(is_uuid) or any(not run.isalpha() for run in runs)
