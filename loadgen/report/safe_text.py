"""Text that is safe to save: what a reader sees is what is there."""

import re

# Control characters but tab and newline, those that reorder their neighbours, and what UTF-8 cannot encode.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    return _HIDDEN.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))


def split_at_commands(text: str) -> list[str]:
    """Prose and `commands` in turn, the latter without their backticks."""
    return re.split(r"""(?<!\S)`((?:\w|--)[\w .,=/'"{}:\[\]+@*-]*)`(?!`)""", text)
