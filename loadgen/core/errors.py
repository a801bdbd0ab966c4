"""The errors that a user is meant to read. Each message names the cause and the way out."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class LoadgenError(Exception):
    exit_status = 1


class InputError(LoadgenError):
    """A file, flag or argument cannot be used."""

    exit_status = 2


class ServerError(LoadgenError):
    """The server cannot take the load: it is not there, refuses us, or has stopped answering."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. The results so far are in `folder`, if anything had been measured."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self.folder = folder


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or all of them if none is near."""
    names = sorted(known)
    nearest = get_close_matches(word, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def require_range(flag: str, value: float | None, least: float, most: float = math.inf) -> None:
    if value is not None and not (math.isfinite(value) and least <= value <= most):
        bounds = f"at least {least:,}" if most == math.inf else f"from {least:,} to {most:,}"
        raise InputError(f"{flag} must be {bounds}, not {value}.")
