"""Printing a command's result, as its document or as JSON."""

import sys
from collections.abc import Iterable
from pathlib import Path

from loadgen.core.files import pretty_json
from loadgen.core.result import Result
from loadgen.report.document import Document
from loadgen.report.terminal import print_blocks, print_document, print_note, print_warnings


def show(result: Result, document: Document, *, as_json: bool, saved: Iterable[Path | None] = ()) -> None:
    content = result.as_json()
    if as_json:
        sys.stdout.buffer.write(pretty_json(content))  # JSON is UTF-8, whatever the locale
        sys.stdout.flush()
        print_warnings(content["warnings"])
        print_blocks(document.gates, stderr=True)
    else:
        print_document(document)
        print_warnings(document.warnings)
    for path in filter(None, saved):
        print_note(f"Saved {path}", stderr=True)
