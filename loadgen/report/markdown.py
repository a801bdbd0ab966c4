"""Reports to paste into an issue or a pull request."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from loadgen.report.safe_text import split_at_commands, visible

# What marks text up, what GitHub would turn into a link, and what opens a list or underlines a heading.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.|^[-+=]")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


def escaped(text: str) -> str:
    """One line that shows as it is written."""
    return _LIST_NUMBER.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", " ".join(text.split())))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, on_the_left: Collection[int] = (0,)) -> str:
    body = [["&emsp;" * cell.startswith(" ") + escaped(cell) for cell in row] for row in rows]
    lines = [
        list(map(escaped, header)),
        ["---" if place in on_the_left else "--:" for place in range(len(header))],
        *body,
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if body else ""


def section(title: str, items: Sequence[str]) -> tuple[str, ...]:
    return (f"## {title}", bullets(items)) if items else ()


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {prose(item)}" for item in items)


def prose(text: str) -> str:
    """Escaped, but for its `commands`."""
    parts = split_at_commands(" ".join(text.split()))
    words = [escaped(parts[0]) + " " * parts[0].endswith(" "), *(_MARKUP.sub(r"\\\g<0>", p) for p in parts[2::2])]
    return words[0] + "".join(f"`{command}`{after}" for command, after in zip(parts[1::2], words[1:], strict=True))


def command_blocks(texts: Sequence[tuple[str, str]]) -> Iterator[str]:
    if texts:
        yield "## Commands"
    for label, text in texts:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        yield f"{escaped(label)}:\n\n{fence}\n{text}\n{fence}"


def document(blocks: Iterable[str]) -> str:
    return visible("\n\n".join(filter(None, blocks))) + "\n"
