"""Reports to paste into an issue or a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence

from loadgen.report.safe_text import split_at_commands, visible

# What marks text up, what GitHub would turn into a link, and what opens a list or underlines a heading.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.|^[-+=]")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


def escaped(text: str) -> str:
    """One line that shows as it is written."""
    return _LIST_NUMBER.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", " ".join(text.split())))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, align: str = "--:") -> str:
    body = [["&emsp;" * cell.startswith(" ") + escaped(cell) for cell in row] for row in rows]
    lines = [list(map(escaped, header)), ["---", *[align] * (len(header) - 1)], *body]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if body else ""


def section(title: str, items: Sequence[str]) -> tuple[str, ...]:
    return (f"## {title}", bullets(items)) if items else ()


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {_with_commands(item)}" for item in items)


def _with_commands(text: str) -> str:
    parts = split_at_commands(" ".join(text.split()))
    prose = [escaped(parts[0]) + " " * parts[0].endswith(" "), *(_MARKUP.sub(r"\\\g<0>", p) for p in parts[2::2])]
    return prose[0] + "".join(f"`{command}`{after}" for command, after in zip(parts[1::2], prose[1:], strict=True))


def command_blocks(texts: Sequence[tuple[str, str]]) -> Iterator[str]:
    if texts:
        yield "## Commands"
    for label, text in texts:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        yield f"{escaped(label)}:\n\n{fence}\n{text}\n{fence}"


def document(blocks: Iterable[str]) -> str:
    return visible("\n\n".join(filter(None, blocks))) + "\n"
