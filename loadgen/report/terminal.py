"""The terminal's view: the result first, then a sentence on it, then the warnings on standard error."""

from collections.abc import Collection, Iterable, Iterator
from textwrap import fill

import rich.table
from rich.console import Console
from rich.text import Text

from loadgen.report.document import (
    Block,
    Bullets,
    Code,
    Divergence,
    Document,
    Facts,
    Paragraph,
    Section,
    Shaded,
    Table,
    shown,
)

WIDEST_TEXT = 100
_TONES = {"plain": "", "quiet": "dim", "good": "green", "bad": "red"}


def print_document(document: Document) -> None:
    """All but the warnings, which are printed with the JSON too."""
    verdict = [Text(_wrapped(document.verdict), "bold"), *_texts(shown(document.lead, "terminal"))]
    subtitle = Text(_wrapped(document.subtitle), "dim")
    body, gates = (list(_texts(shown(blocks, "terminal"))) for blocks in (document.blocks, document.gates))
    parts = [subtitle, *body, _lines(verdict)] if document.verdict_last else [_lines([*verdict, subtitle]), *body]
    console().print(Text("\n\n").join(filter(None, [*parts, _lines(gates)])))


def print_blocks(blocks: Iterable[Block], *, stderr: bool = False) -> None:
    for text in _texts(shown(blocks, "terminal")):
        console(stderr=stderr).print(text)


def _texts(blocks: Iterable[Block]) -> Iterator[Text]:
    for block in blocks:
        match block:
            case Section():
                first, *rest = _texts(block.blocks)
                yield from (_titled(block.title, first), *rest)
            case Paragraph():
                yield Text(_wrapped(block.text), _TONES[block.tone])
            case Bullets():
                yield _titled(block.title, Text("\n".join(_wrapped(f"- {item}", hang=2) for item in block.items)))
            case Facts():
                yield _facts(block)
            case Code():
                yield _titled(block.label, Text(printable(block.text)))
            case Divergence():
                yield _divergence(block)
            case Table():
                yield _table(block)


def _lines(texts: Iterable[Text]) -> Text:
    return Text("\n").join(filter(None, texts))


def _titled(title: str, text: Text) -> Text:
    return Text.assemble((printable(title), "bold"), "\n", text) if title else text


def _wrapped(text: str, taken: int = 0, *, hang: int = 0) -> str:
    """Never within `flags`, so that they can be copied, nor in a log, so that it can be searched."""
    out, text = console(), printable(text)
    if not out.is_terminal:
        return text
    glued = "`".join(part.replace(" ", "\0") if place % 2 else part for place, part in enumerate(text.split("`")))
    width = max(30, min(out.width, WIDEST_TEXT) - taken)
    lines = (
        fill(line, width, subsequent_indent=" " * hang, break_on_hyphens=False, break_long_words=False)
        for line in glued.split("\n")
    )
    return "\n".join(lines).replace("\0", " ")


def _facts(facts: Facts) -> Text:
    taken = max(len(label) for label, _ in facts.rows) + 4
    rows = ((Text(printable(f"  {label}"), "cyan"), Text(_wrapped(text, taken))) for label, text in facts.rows)
    return _aligned(rows, words=(0, 1))


def _table(table: Table) -> Text:
    header = [Text(printable(title), "bold") for title in table.header]
    text = _aligned([header, *(map(_cell, row) for row in table.rows)], table.words)
    return Text.assemble(text, "\n", (_wrapped(table.note), "dim")) if table.note else text


def _cell(cell: str | Shaded) -> Text:
    shade = cell.shade if isinstance(cell, Shaded) else 0
    return Text(printable(str(cell)), "green" if shade > 0 else "red" if shade < 0 else "")


def _aligned(rows: Iterable[Iterable[Text]], words: Collection[int]) -> Text:
    """Words on the left and figures on the right, never cut to fit the terminal."""
    grid = rich.table.Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    for place, column in enumerate(grid.columns):
        column.justify, column.no_wrap = "left" if place in words else "right", True
    out = console()
    lines = [
        Text.assemble(*((segment.text, segment.style or "") for segment in line))
        for line in out.render_lines(grid, out.options.update_width(1_000_000), pad=False)
    ]
    for line in lines:
        line.rstrip()
    return Text("\n").join(lines)


def _divergence(block: Divergence) -> Text:
    shared = _one_line(block.shared) + "│" * bool(block.shared)
    rows = (
        (Text(f"  {label}"), Text.assemble(shared, (_one_line(ending), colour)))
        for (label, ending), colour in zip(block.endings.items(), ("green", "red"), strict=True)
    )
    return Text.assemble((_one_line(block.caption), "dim"), "\n", _aligned(rows, words=(0, 1)))


def _one_line(text: str) -> str:
    return printable(text.replace("\n", "⏎"))


def console(*, stderr: bool = False) -> Console:
    """Without markup, so that a name such as `[bold]` stays text."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Names and messages from servers and files must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)


def print_table(header: Iterable[str], body: Iterable[Iterable[str]]) -> None:
    console().print(_table(Table("", list(header), [list(row) for row in body])))


def print_note(text: str, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(printable(text), style="dim")


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        console(stderr=True).print(Text.assemble(("Warning: ", "yellow"), printable(warning)))


def print_error(message: str) -> None:
    console(stderr=True).print(Text.assemble(("Error: ", "bold red"), printable(message)))
