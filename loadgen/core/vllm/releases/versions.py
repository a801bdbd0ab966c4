"""vLLM's version numbers, and rules that hold for a span of them."""

import re
from dataclasses import field, fields
from typing import Any, TypeGuard, TypeVar

Number = tuple[int, int]
Rules = TypeVar("Rules")

_VERSION = re.compile(r"[vV]?(\d{1,3})\.(\d{1,3})(?:[.+a-z-][\w.+-]*)?", re.ASCII)
_UNTAGGED_BUILD = "0.1.dev"  # what vLLM calls itself when it is built from a clone without tags


def is_version(text: str | None) -> TypeGuard[str]:
    return bool(text and _VERSION.fullmatch(text) and not text.startswith(_UNTAGGED_BUILD))


def number_of(version: str) -> Number:
    """0.36, v0.36.0 and 0.36.1rc1.dev5+g1a2b are all release (0, 36)."""
    if not (match := _VERSION.fullmatch(version)):
        raise ValueError(version)
    return int(match[1]), int(match[2])


def release_name(version: str) -> str:
    return "{}.{}".format(*number_of(version))


def since(first: str, until: str | None = None) -> Any:
    """A field that is true from the release `first` on. `until` is the first release that has it no more."""
    return field(default=False, metadata={"span": (number_of(first), number_of(until or "999.0"))})


def until(first_without: str) -> Any:
    return since("0.0", first_without)


def rules_of(kind: type[Rules], release: Number) -> Rules:
    spans = {each.name: each.metadata["span"] for each in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: first <= release < end for name, (first, end) in spans.items()})
