"""The terminal's view: the result first, then a sentence on it, then the warnings on standard error."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text


def console(*, stderr: bool = False) -> Console:
    """Without markup, so that a name such as `[bold]` stays text."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Names and messages from servers and files must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)


def print_table(header: Iterable[str], body: Iterable[Iterable[str]]) -> None:
    """The first column on the left and the others on the right, never cut to fit the terminal."""
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", no_wrap=True)
    for row in body:
        table.add_row(*map(printable, row))
    out = console()
    out.width = 10_000
    out.print(table)


def print_note(text: str, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(printable(text), style="dim")


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        console(stderr=True).print(Text.assemble(("Warning: ", "yellow"), printable(warning)))


def print_error(message: str) -> None:
    console(stderr=True).print(Text.assemble(("Error: ", "bold red"), printable(message)))
