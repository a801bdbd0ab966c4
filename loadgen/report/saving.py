"""Saving a document as a page or as Markdown."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from loadgen.core.errors import InputError
from loadgen.core.files import writing
from loadgen.report.document import Document
from loadgen.report.markdown import as_markdown


def destinations(sources: Iterable[Path | str], **asked: Path | str | None) -> dict[str, Path]:
    """Each kind's path. A slip of the shell's completion must not cost the `sources` that the report is made from."""
    paths = {kind: Path(path) for kind, path in asked.items() if path}
    origins = {Path(source).resolve(): source for source in sources}
    taken: dict[Path, str] = {}
    for kind, path in paths.items():
        if path.is_dir():
            raise InputError(f"--{kind} takes a file's name, and {path} is a folder.")
        place = path.resolve()
        for origin, source in origins.items():
            if place == origin or (place.suffix in (".json", ".jsonl", ".log") and place.is_relative_to(origin)):
                raise InputError(f"--{kind} {path} could overwrite a record in {source}. Give another name.")
        if (other := taken.setdefault(place, kind)) != kind:
            raise InputError(f"--{other} and --{kind} both name {path}. Give each a file of its own.")
    return paths


def save(document: Document, paths: Mapping[str, Path]) -> None:
    if path := paths.get("markdown"):
        save_text(as_markdown(document), path)
    if path := paths.get("html"):
        from loadgen.report.html.page import as_page  # matplotlib takes a second to import

        save_text(as_page(document), path)


def save_text(text: str, path: Path) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
