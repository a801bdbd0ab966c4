import csv

import pytest
from msgspec.structs import replace

from loadgen.core.accuracy import Calibration
from loadgen.report.conclusion import subtitle
from loadgen.report.spreadsheet import study_csv
from loadgen.report.study import verdict_note, work_table
from tests.report.studies import recorded_study


@pytest.fixture
def study(tmp_path):
    return recorded_study(tmp_path / "study")


def test_repeated_launches_show_the_rates_that_the_verdict_compares(study):
    assert not work_table(study).note
    comparison = study.comparisons["mtp"]
    comparison.launches = (2, 2)
    comparison.baseline, comparison.candidate, comparison.control = 900, 600, 700
    assert [row[2] for row in work_table(study).rows] == ["900", "600", "700"]
    assert "mean" in work_table(study).note


def test_where_nothing_was_solved_the_table_counts_what_the_verdict_does(study):
    for summary in study.arms.values():
        summary.solved = summary.solved_per_hour = 0
    table = work_table(study)
    assert (table.header[2], table.rows[0][2]) == ("Tasks/h", "991")


def test_a_study_is_as_calibrated_as_its_least_trusted_arm(study):
    for summary, status in zip(study.arms.values(), ("calibrated", "extrapolated", "calibrated"), strict=True):
        summary.source, summary.calibration = "simulated", Calibration(status=status)
    assert subtitle(study).startswith("simulated, extrapolated")


def test_the_note_says_once_where_ranges_come_from_and_keeps_labels_apart(study):
    losing = replace(study.comparisons["mtp"], interval_basis="simulator_error", speculation="mtp-1", change=-0.5)
    study.comparisons = {"mtp": losing, "both": replace(losing, acceptance_basis="assumed")}
    study.details["mtp"].label = "MTP 1"
    study.details["both"] = replace(study.details["mtp"], label="MTP 1 and offload")
    assert verdict_note(study) == (
        'In simulation, "MTP 1" and "MTP 1 and offload" would lose at any acceptance. '
        "Ranges come from the simulator's own error, and from any acceptance that it estimated."
    )


def test_the_csv_holds_every_stream_count(study):
    study.details["mtp"].plain_tokens_per_s[32] = 1500
    rows = csv.DictReader(study_csv(study).splitlines())
    assert [row["plain_tokens_per_s_32"] for row in rows] == ["", "1500", ""]


def test_an_arms_folder_is_told_from_a_runs(command, study, tmp_path):
    (launch := tmp_path / "study/arm/launch-1").mkdir(parents=True)
    (launch / "launch.json").write_text("{}")
    assert "without a result" in command("compare", launch.parent, launch.parent).err
    (tmp_path / "study/mtp").rename(launch / "agents")
    assert "part of a study" in command("report", launch.parent).err
