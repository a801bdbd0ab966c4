import pytest
from markdown_it import MarkdownIt

from loadgen.report.document import (
    FILES,
    PAGE,
    TERMINAL,
    Bar,
    BarChart,
    Bullets,
    Code,
    Deferred,
    Divergence,
    Document,
    Facts,
    LineChart,
    Paragraph,
    Section,
    Shaded,
    Table,
    Tile,
    Tiles,
)
from loadgen.report.html.page import as_page
from loadgen.report.saving import as_markdown
from loadgen.report.terminal import print_document
from loadgen.report.units import seconds
from tests.report.browser import chromium, open_page  # noqa: F401
from tests.report.studies import HOSTILE

# ruff: noqa: F811


def with_every_block(text):
    heat = [[str(agents), *(Shaded(f"{shade:+}0%", shade / 5, text) for shade in range(-4, 5))] for agents in (8, 4)]
    wide = [text, *["12,345 ms"] * 11, text * 3]
    blocks = [
        Tiles([Tile(text, "1,270", text)]),
        Facts([(text, text), ("  minor", "3 s")], text),
        Table(text, [text, *["A long title"] * 11, text], [wide] * 2, text, (0, 12), 0),
        Table("Narrow", ["Agents", "Tasks/h"], [["8", "1,270"]]),
        Table("Map", ["Agents", *["100k"] * 9], heat),
        BarChart(text, [Bar.of(text, 3, "3", "#3d72d9"), Bar.of("unknown", None, "–", "#3d72d9")], note=text),
        LineChart(text, {text: [(1, 5), (2, None), (64, 9)], "nothing": []}, text, evenly=True),
        LineChart("Limited", {text: [(1, 0.5), (20, 1), (64, 90)]}, "Agents", seconds, limit=2),
        LineChart("Empty", {}, "Agents"),
        Section(text, [Bullets(text, [text]), Code(text, text), Divergence(text, text, {"a": text, "b": text})]),
        Section("Folded", [Paragraph(text, "bad")], folded=True),
    ]
    return Document(text, text, blocks, lead=[Paragraph(text)], subtitle=text, source="simulated", warnings=[text])


def in_each_form(document, capsys):
    print_document(document)
    return {"terminal": capsys.readouterr().out, "markdown": as_markdown(document), "page": as_page(document)}


@pytest.mark.parametrize("text", [HOSTILE, "W" * 70, "Use `--max-num-seqs 8` here"])
def test_every_block_fits_the_page_and_stays_text(tmp_path, open_page, text):
    (tmp_path / "page.html").write_text(as_page(with_every_block(text)))
    page = open_page(tmp_path / "page.html")
    assert page.inner_text("h1") == text.replace("`", "")
    assert page.locator("a:not([href^='#'])").count() == 0
    page.set_viewport_size({"width": 360, "height": 800})
    assert [head.is_visible() for head in page.locator("thead").all()] == [False, True, True]


def test_text_adds_no_markup_to_markdown():
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(as_markdown(with_every_block(HOSTILE)))
    inline = {child.type for token in tokens for child in token.children or ()}
    assert inline <= {"text", "strong_open", "strong_close", "code_inline"}
    assert "html_block" not in {token.type for token in tokens}
    assert sum(token.type == "table_open" for token in tokens) == 4


def test_text_does_not_steer_the_terminal(capsys):
    print_document(with_every_block("\x1b[2J[bold]a"))
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert "?[2J[bold]a" in printed


def test_a_block_is_shown_only_where_it_asks_to_be(capsys):
    blocks = [
        Paragraph("ALL"),
        Paragraph("SHORT", shown_in=TERMINAL),
        Section("LONG", [Paragraph("more", shown_in=FILES)]),
        Deferred(lambda: [Paragraph("SLOW")], shown_in=PAGE),
        Section("EMPTY", [Table("", ["a"], []), Paragraph("")]),
    ]
    found = {
        form: [word for word in ("ALL", "SHORT", "LONG", "SLOW", "EMPTY") if word in text]
        for form, text in in_each_form(Document("title", "Verdict.", blocks), capsys).items()
    }
    assert found == {"terminal": ["ALL", "SHORT"], "markdown": ["ALL", "LONG"], "page": ["ALL", "LONG", "SLOW"]}


def test_the_terminal_aligns_wide_characters_and_never_cuts_a_table(capsys):
    table = Table("", ["Arm", "Rate", "Flags"], [["模型", "5", "x" * 200], ["a", "1,000", ""]], words=(0, 2))
    print_document(Document("title", "Verdict.", [table], subtitle="Of this.", verdict_last=True))
    assert capsys.readouterr().out.split("\n") == [
        *("Of this.", ""),
        *("Arm    Rate  Flags", f"模型      5  {'x' * 200}", "a     1,000", ""),
        *("Verdict.", ""),
    ]


def test_a_terminal_wraps_sentences_but_not_commands(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "COLUMNS": "40", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    command = "vllm serve model " + "--flag value " * 9
    print_document(Document("", "V.", [Paragraph("word " * 6 + "`--max-num-seqs 8` end"), Code("", command)]))
    assert capsys.readouterr().out.splitlines()[2:] == [("word " * 6).strip(), "`--max-num-seqs 8` end", "", command]
