"""Saving a run's, a study's or a plan's page, Markdown and CSV."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import InputError
from loadgen.core.files import writing
from loadgen.core.run_folder import read_run
from loadgen.planning.results import Plan
from loadgen.report.plan.tables import plan_csv
from loadgen.report.run.exports import run_csv, run_markdown
from loadgen.report.study.exports import study_csv, study_markdown
from loadgen.study.results import Study

Kind = Literal["html", "markdown", "csv"]
PAGE = "report.html"


def write_usual_reports(result: Study | Plan) -> Path:
    """Into the result's own folder. Returns the page."""
    names: dict[Kind, str] = {"csv": "report.csv", "markdown": "report.md", "html": PAGE}
    if isinstance(result, Plan):
        del names["markdown"]
    export(result, {kind: Path(result.folder, name) for kind, name in names.items()})
    return Path(result.folder, PAGE)


def export(result: Summary | Study | Plan, paths: Mapping[Kind, Path]) -> None:
    if "markdown" in paths and isinstance(result, Plan):
        raise InputError("A plan has a page and a CSV, but no Markdown. Leave out --markdown.")
    for kind, path in paths.items():
        text = _page(result) if kind == "html" else _text(result, kind)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())


def _text(result: Summary | Study | Plan, kind: Kind) -> str:
    if isinstance(result, Plan):
        return plan_csv(result)
    if isinstance(result, Study):
        return study_csv(result) if kind == "csv" else study_markdown(result)
    return run_csv(result) if kind == "csv" else run_markdown(result, read_run(Path(str(result.folder))).info)


def _page(result: Summary | Study | Plan) -> str:
    from loadgen.report.plan.page import plan_page  # matplotlib takes a second to import
    from loadgen.report.run.page import run_page
    from loadgen.report.study.page import study_page

    if isinstance(result, Summary):
        return run_page(read_run(Path(str(result.folder))), result)
    return plan_page(result) if isinstance(result, Plan) else study_page(result)


def check_destinations(paths: Mapping[Kind, Path], folder: Path) -> None:
    """A slip of the shell's completion must not cost the records that the report is made from."""
    taken: dict[Path, Kind] = {}
    for kind, path in paths.items():
        if path.is_dir():
            raise InputError(f"--{kind} takes a file's name, and {path} is a folder.")
        place = path.resolve()
        if place.suffix in (".json", ".jsonl", ".log") and place.is_relative_to(folder.resolve()):
            raise InputError(f"--{kind} {path} could overwrite a record in {folder}. Give another name.")
        if (other := taken.setdefault(place, kind)) != kind:
            raise InputError(f"--{other} and --{kind} both name {path}. Give each a file of its own.")
