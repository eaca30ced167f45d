"""Finds the tokens, keys and passwords in a command, and keeps them out of what is stored."""

from epochbench.masking.commands import Masked, mask_arguments, mask_command, secrets_in_command
from epochbench.masking.names import is_secret_file
from epochbench.masking.output import MASK, Masker, secrets_in_environment

__all__ = [
    "MASK",
    "Masked",
    "Masker",
    "is_secret_file",
    "mask_arguments",
    "mask_command",
    "secrets_in_command",
    "secrets_in_environment",
]
