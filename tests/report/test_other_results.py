"""The results that `loadgen report` cannot open save their own page and Markdown."""

import pytest

from loadgen import compare_lossless
from loadgen.report.lossless import answers_document
from loadgen.report.saving import save
from tests.lossless.conftest import LIMIT
from tests.lossless.planted import PlantedServer, record_directly
from tests.report.browser import chromium, open_page  # noqa: F401
from tests.report.studies import PLAIN

# ruff: noqa: F811


def test_an_inspection_says_the_same_in_each_form(command, tmp_path):
    ended = command("inspect", "default", "--limit", 4, "--html", tmp_path / "a.html", "--markdown", tmp_path / "a.md")
    texts = ended.out, (tmp_path / "a.md").read_text(), (tmp_path / "a.html").read_text()
    for words in (ended.out.splitlines()[0], "Longest context", "At best"):
        assert all(words in text for text in texts)


@pytest.mark.parametrize("name", ["trace.csv", "trace.jsonl"])
def test_a_report_never_overwrites_the_trace(command, tmp_path, name):
    (trace := tmp_path / name).write_bytes(kept := (PLAIN / "run.json").read_bytes())
    ended = command("inspect", trace, "--markdown", trace)
    assert (ended.status, "could overwrite" in ended.err, trace.read_bytes()) == (2, True, kept)


@pytest.fixture(scope="module")
def changed_answers(tmp_path_factory):  # before Chromium holds the event loop
    servers = PlantedServer(None, speculating=False), PlantedServer("garbage")
    return compare_lossless(*(record_directly(each, tmp_path_factory.mktemp("answers"), LIMIT) for each in servers))


def test_changed_answers_show_where_they_part(changed_answers, tmp_path, open_page):
    save(answers_document(changed_answers), {"html": tmp_path / "a.html"})
    page = open_page(tmp_path / "a.html")
    assert page.inner_text("h1").startswith("Not equivalent")
    assert page.locator("mark").nth(1).text_content() == changed_answers.findings[0].examples[0].candidate
