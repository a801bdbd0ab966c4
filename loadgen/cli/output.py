"""Printing a command's result, as text or as JSON."""

import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

from loadgen.core.files import pretty_json
from loadgen.core.result import Result
from loadgen.report.terminal import print_warnings

R = TypeVar("R", bound=Result)


def show(result: R, print_text: Callable[[R], None], *, as_json: bool, warnings: Iterable[str] | None = None) -> None:
    """`warnings` replaces the result's own, where the text has already said some of them."""
    content = result.as_json()
    if as_json:
        sys.stdout.buffer.write(pretty_json(content))  # JSON is UTF-8, whatever the locale
        sys.stdout.flush()
    else:
        print_text(result)
    print_warnings(content["warnings"] if warnings is None else warnings)
