import csv
import json
import shlex
import shutil
from io import StringIO

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from loadgen.analysis.run.summarize import read_summary
from loadgen.cli.main import app
from loadgen.core.errors import InputError
from loadgen.core.files import pretty_json
from loadgen.core.records import RunInfo, ServerInfo
from loadgen.core.run_folder import read_run
from loadgen.report.run import run_commands
from loadgen.report.saving import as_markdown, escaped
from loadgen.report.spreadsheet import csv_text, study_csv
from loadgen.report.study import study_commands, study_document
from tests.report.studies import HOSTILE, MTP, hostile_study, recorded_study

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def loadgen(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def rows_of(text):
    return list(csv.DictReader(StringIO(text.removeprefix("\ufeff"))))


def test_csv_has_a_marked_row_an_arm_with_numbers_as_numbers(tmp_path):
    study = recorded_study(tmp_path, source="simulated")
    baseline, mtp, control = rows_of(study_csv(study))
    assert [row["source"] for row in (baseline, mtp, control)] == ["simulated"] * 3
    assert float(mtp["change"]) == study.comparisons["mtp"].change < 0
    assert float(mtp["reuse_none"]) == study.arms["mtp"].reuse.none
    assert (baseline["change"], baseline["solved"], baseline["errored"]) == ("", "", "0")


def test_a_failed_arm_has_its_cause_and_no_figures(tmp_path):
    failed = rows_of(study_csv(hostile_study(tmp_path)))[-1]
    assert (failed["arm"], failed["failure"], failed["tasks"]) == (f"'{HOSTILE}", f"'{HOSTILE}", "")


@pytest.mark.parametrize("name", ["=1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1", "a\t=1", 'a\n"=1'])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_cell_is_a_formula_whatever_the_delimiter(name, delimiter):
    text = csv_text([{"first": "x", "name": name}])
    cells = [cell for row in csv.reader(StringIO(text), delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]


@pytest.mark.parametrize("name", [HOSTILE, "# a", "- a", "1. a", "> a", "---", "~~a~~", "a_b_ \\*", "![a](b)", "<!--"])
def test_escaped_markdown_shows_as_written(name):
    opening, inline, _ = GITHUB.parse(escaped(name))
    assert opening.type == "paragraph_open"
    assert [(token.type, token.content) for token in inline.children] == [("text", name)]


def test_names_add_no_markup_to_a_studys_markdown(tmp_path):
    study = hostile_study(tmp_path)
    tokens = GITHUB.parse(as_markdown(study_document(study)))
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline} == {"text", "strong_open", "strong_close", "code_inline"}
    assert not [token for token in tokens if token.type == "html_block"]
    assert study.details["mtp"].command + "\n" in [token.content for token in tokens if token.type == "fence"]
    cells = [tokens[index + 1].children[0].content for index, token in enumerate(tokens) if token.type == "td_open"]
    assert cells.count(HOSTILE) == 3


def test_report_writes_nothing_unless_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recorded_study(tmp_path / "study")
    before = sorted(tmp_path.rglob("*"))
    assert "MTP 1" in loadgen("report", "study").stdout
    assert "tasks an hour" in loadgen("report", "study/mtp").stdout
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("folder", "key", "rows"), [("moved", "comparisons", 3), ("moved/mtp", "tasks_per_hour", 1)])
def test_report_saves_each_format_and_keeps_json_apart(tmp_path, monkeypatch, folder, key, rows):
    monkeypatch.chdir(tmp_path)
    recorded_study(tmp_path / "study")
    shutil.move("study", "moved")
    result = loadgen("report", folder, "--html", "new/a.html", "--markdown", "a.md", "--csv", "a.csv", "--json")

    assert key in json.loads(result.stdout)
    assert "data:image/png" in (tmp_path / "new/a.html").read_text()
    assert "<table>" in GITHUB.render((tmp_path / "a.md").read_text())
    assert len(rows_of((tmp_path / "a.csv").read_text())) == rows


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--html run", "is a folder"),
        ("--csv run/steps.jsonl", "could overwrite a record"),
        ("--csv a --html ./a", "both name"),
        ("--csv run/run.json/a.csv", "Cannot write"),
    ],
)
def test_a_bad_destination_is_refused_and_costs_nothing(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(MTP, "run")
    with pytest.raises(InputError, match=message):
        loadgen("report", "run", *flags.split())
    assert read_summary("run").steps == read_summary(MTP).steps


def test_the_rebuilt_command_repeats_a_simulation(tmp_path):
    command = (
        "simulate --model qwen3.5-27b-int4 --card h100-sxm --agents 2 --limit 3 --scripted --seed 5 --acceptance 0.6 "
        """--solve-rate 0.5 -- --max-num-seqs 16 --speculative-config '{"method":"mtp","num_speculative_tokens":1}'"""
    )
    loadgen("simulate", "--out", tmp_path / "first", *shlex.split(command)[1:])
    first = read_run(tmp_path / "first")
    [(_, rebuilt)] = run_commands(first.info)
    loadgen("simulate", "--out", tmp_path / "again", *shlex.split(rebuilt)[2:])
    assert read_run(tmp_path / "again") == first


def test_a_measured_runs_commands_name_what_was_set_and_no_secret():
    info = RunInfo(
        source="measured",
        agents=8,
        server=ServerInfo(model="org/my model", args=["--api-key", "sk-123456"]),
        settings={"url": "http://localhost:8000", "thinking": True, "seed": 0, "extra_body": {"top_k": 1}},
    )
    assert dict(run_commands(info)) == {
        "The server": "vllm serve 'org/my model' --api-key '***'",
        "The load": """loadgen run --url http://localhost:8000 --agents 8 --thinking --extra-body '{"top_k": 1}'""",
    }


def test_a_study_names_each_different_load_once(tmp_path):
    study = recorded_study(tmp_path)
    for name, agents in {"baseline": 4, "mtp": 8, "cut": 4}.items():
        info = RunInfo(source="measured", agents=agents, settings={"url": "http://localhost", "scripted": True})
        (tmp_path / name / "run.json").write_bytes(pretty_json(info))
    assert study_commands(study)[3:] == [
        ("The load on plain; control for MTP 1", "loadgen run --url http://localhost --scripted --agents 4"),
        ("The load on MTP 1", "loadgen run --url http://localhost --scripted --agents 8"),
    ]


def test_a_run_against_the_stand_in_is_not_called_a_simulate_command():
    info = RunInfo(
        source="simulated", agents=4, card="l40s", server=ServerInfo(model="m"), settings={"url": "http://a"}
    )
    assert [text for _, text in run_commands(info)] == [
        "loadgen serve --model m --card l40s",
        "loadgen run --url http://a --agents 4",
    ]
