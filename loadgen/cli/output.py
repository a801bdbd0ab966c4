"""Printing a command's result, as its document or as JSON."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from loadgen.core.files import pretty_json
from loadgen.core.result import Result
from loadgen.report.document import Document
from loadgen.report.terminal import print_blocks, print_document, print_note, print_warnings


def show(
    result: Result, document: Document | Callable[[Any], None], *, as_json: bool, saved: Iterable[Path | None] = ()
) -> None:
    content = result.as_json()
    if as_json:
        sys.stdout.buffer.write(pretty_json(content))  # JSON is UTF-8, whatever the locale
        sys.stdout.flush()
    if not isinstance(document, Document):  # a plan
        if not as_json:
            document(result)
        print_warnings(content["warnings"])
    elif as_json:
        print_warnings(content["warnings"])
        print_blocks(document.gates, stderr=True)
    else:
        print_document(document)
        print_warnings(document.warnings)
    for path in filter(None, saved):
        print_note(f"Saved {path}", stderr=True)
