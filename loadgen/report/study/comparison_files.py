"""Saving what `loadgen compare` found."""

from pathlib import Path

from loadgen.report.files import Kind, check_destinations, export
from loadgen.study.results import Study


def save_comparison(study: Study, html: Path | str | None, markdown: Path | str | None) -> None:
    asked: dict[Kind, Path | str | None] = {"html": html, "markdown": markdown}
    paths = {kind: Path(path) for kind, path in asked.items() if path}
    for run in (run for arm in study.details.values() for run in arm.runs):
        check_destinations(paths, Path(run))
    export(study, paths)
