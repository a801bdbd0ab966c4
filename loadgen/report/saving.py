"""Saving a document as a page, or as Markdown to paste into an issue or a pull request."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from loadgen.core.errors import InputError
from loadgen.core.files import writing
from loadgen.report.document import (
    Block,
    Bullets,
    Code,
    Divergence,
    Document,
    Facts,
    Paragraph,
    Section,
    Table,
    shown,
    split_at_commands,
    visible,
)

# What marks text up, what GitHub would turn into a link, and what opens a list or underlines a heading.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.|^[-+=]")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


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


def as_markdown(document: Document) -> str:
    mark = " (simulated)" * (document.source == "simulated")
    blocks = [
        *document.lead,
        *document.gates,
        Paragraph(document.subtitle),
        *document.blocks,
        Section("Warnings", [Bullets("", document.warnings)]),
    ]
    parts = [f"# {escaped(document.title)}{mark}", f"**{prose(document.verdict)}**", *_parts(shown(blocks, "markdown"))]
    return visible("\n\n".join(filter(None, parts))) + "\n"


def _parts(blocks: Iterable[Block], depth: int = 2) -> Iterator[str]:
    for block in blocks:
        match block:
            case Section():
                yield f"{'#' * depth} {escaped(block.title)}"
                yield from _parts(block.blocks, depth + 1)
            case Paragraph():
                yield from map(prose, block.text.split("\n"))
            case Bullets():
                yield from (_label(block.title), "\n".join(f"- {prose(item)}" for item in block.items))
            case Facts():
                yield _table(("", ""), block.rows, (0, 1), prose)
            case Code():
                yield from (_label(block.label), _fenced(block.text))
            case Divergence():
                yield escaped(block.caption)
                yield _fenced("\n".join(f"{label}: {block.shared}│{ending}" for label, ending in block.endings.items()))
            case Table():
                yield from (_table(block.header, block.rows, block.words, escaped), prose(block.note))


def _label(text: str) -> str:
    return f"**{escaped(text)}**" if text else ""


def _table(
    header: Sequence[str], rows: Iterable[Sequence[object]], words: Collection[int], text: Callable[[str], str]
) -> str:
    lines = [
        list(map(escaped, header)),
        ["---" if place in words else "--:" for place in range(len(header))],
        *(["&emsp;" * cell.startswith(" ") + text(cell) for cell in map(str, row)] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def escaped(text: str) -> str:
    """One line that shows as it is written."""
    return _LIST_NUMBER.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", " ".join(text.split())))


def prose(text: str) -> str:
    """Escaped, but for its `commands`."""
    parts = split_at_commands(" ".join(text.split()))
    words = [escaped(parts[0]) + " " * parts[0].endswith(" "), *(_MARKUP.sub(r"\\\g<0>", p) for p in parts[2::2])]
    return words[0] + "".join(f"`{command}`{after}" for command, after in zip(parts[1::2], words[1:], strict=True))
