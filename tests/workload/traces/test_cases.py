"""Each folder of `cases` holds a log that was once misread, and a case.json with the fault and the right figures."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from loadgen.cli.main import app

CASES = sorted(path.parent for path in Path(__file__).with_name("cases").glob("*/case.json"))


def value_at(figures, key):
    """`a.0.b` walks objects and lists, and `*` takes every item of a list."""
    if not key:
        return figures
    first, _, rest = key.partition(".")
    if first == "*":
        return [value_at(item, rest) for item in figures]
    return value_at(figures[int(first) if isinstance(figures, list) else first], rest)


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_a_case_gives_its_right_figures(tmp_path, monkeypatch, folder):
    case = json.loads((folder / "case.json").read_text())
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "case"))
    if Path("make.py").exists():
        runpy.run_path("make.py")
    figures = json.loads(CliRunner().invoke(app, [*case["command"], "--json"], catch_exceptions=False).stdout)
    for rule in case["expect"]:
        got = value_at(figures, rule["key"])
        text = json.dumps(got).lower()
        assert got == rule.get("equals", got), rule
        assert "between" not in rule or rule["between"][0] <= got <= rule["between"][1], rule
        assert any(word.lower() in text for word in rule.get("mentions", [""])), rule
        assert not any(word.lower() in text for word in rule.get("omits", [])), rule
