"""The reports of the results that have a folder."""

from collections.abc import Mapping
from pathlib import Path

from loadgen.analysis.run.summary import Summary
from loadgen.diagnosis.results import Diagnosis
from loadgen.planning.results import Plan
from loadgen.report.diagnosis import diagnosis_csv, diagnosis_document
from loadgen.report.document import Document
from loadgen.report.plan.document import plan_document
from loadgen.report.plan.tables import plan_csv
from loadgen.report.run import run_document
from loadgen.report.saving import destinations, save, save_text
from loadgen.report.spreadsheet import run_csv, study_csv
from loadgen.report.study import comparison_document, study_document
from loadgen.study.results import Study

PAGE = "report.html"

Stored = Summary | Study | Plan | Diagnosis


def document_of(result: Stored) -> Document:
    if isinstance(result, Diagnosis):
        return diagnosis_document(result)
    if isinstance(result, Plan):
        return plan_document(result)
    return study_document(result) if isinstance(result, Study) else run_document(result)


def csv_of(result: Stored) -> str:
    if isinstance(result, Diagnosis):
        return diagnosis_csv(result)
    if isinstance(result, Plan):
        return plan_csv(result)
    return study_csv(result) if isinstance(result, Study) else run_csv(result)


def export(result: Stored, paths: Mapping[str, Path]) -> None:
    save(document_of(result), paths)
    if path := paths.get("csv"):
        save_text(csv_of(result), path)


def write_usual_reports(result: Study | Plan | Diagnosis) -> Path:
    """Into the result's own folder. Returns the page."""
    names = {"csv": "report.csv", "markdown": "report.md", "html": PAGE}
    export(result, {kind: Path(result.folder, name) for kind, name in names.items()})
    return Path(result.folder, PAGE)


def save_comparison(study: Study, html: Path | str | None, markdown: Path | str | None) -> None:
    runs = (run for arm in study.details.values() for run in arm.runs)
    save(comparison_document(study), destinations(runs, html=html, markdown=markdown))
