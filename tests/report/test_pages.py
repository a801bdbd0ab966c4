import random
import shutil

import pytest
from msgspec.structs import replace

from loadgen.analysis.run.summarize import read_summary
from loadgen.core.records import Run, RunInfo
from loadgen.core.run_folder import write_run
from loadgen.report.files import export, write_usual_reports
from loadgen.report.units import number
from loadgen.study.results import ranked
from tests.report.browser import chromium, open_page  # noqa: F401
from tests.report.studies import HOSTILE, MTP, PLAIN, hostile_study, recorded_study, steady_run, with_changed_answers

# ruff: noqa: F811


def page_of_run(folder):
    export(read_summary(folder), {"html": folder / "report.html"})
    return folder / "report.html"


def figure(page, title):
    return page.locator("figure", has=page.locator("h3", has_text=title)).first


def test_a_study_opens_with_its_verdict_and_holds_every_chart(tmp_path, open_page):
    study = recorded_study(tmp_path)
    page = open_page(write_usual_reports(study))

    assert page.inner_text("h1").startswith("Do not use MTP 1: it finishes 32% fewer tasks an hour than plain")
    assert "--speculative-config" in figure(page, "What differs").inner_text()
    assert figure(page, "Tokens a second").locator(".value").all_inner_texts() == ["400", "500 +25%"]
    for title in ("Tasks an hour", "MTP 1", "found in the cache", "Energy", "Each agent's steps"):
        assert figure(page, title).locator("svg").count(), title
    assert "Not known" in figure(page, "KV usage").inner_text()
    assert study.details["mtp"].command in page.locator("pre").all_inner_texts()
    assert "control for MTP 1, already up" in page.inner_text("body")
    assert "simulated" not in page.inner_text("body").lower()


def test_the_waterfall_is_drawn_to_scale(tmp_path, open_page):
    study = recorded_study(tmp_path)
    comparison = study.comparisons["mtp"]
    comparison.baseline, comparison.control, comparison.candidate = 752, 467, 330
    chart = open_page(write_usual_reports(study)).locator(".waterfall")

    assert chart.locator(".value").all_inner_texts() == ["752", "−285", "467", "−137", "330"]
    frame = chart.locator("svg").bounding_box()
    boxes = [path.bounding_box() for path in chart.locator("path").all()[:5]]
    edges = [(box["x"] + side * box["width"] - frame["x"]) / frame["width"] * 752 for box in boxes for side in (0, 1)]
    assert edges == pytest.approx([0, 752, 467, 752, 0, 467, 330, 467, 0, 330], abs=2)
    for box, track in zip(boxes, chart.locator(".track").all(), strict=True):
        row = track.bounding_box()
        assert box["y"] + box["height"] / 2 == pytest.approx(row["y"] + row["height"] / 2, abs=1)


def test_each_simulated_chart_and_table_says_so(tmp_path, open_page):
    page = open_page(write_usual_reports(recorded_study(tmp_path, source="simulated")))
    parts = page.locator("figure").all_inner_texts()
    assert len(parts) >= 10
    assert all("simulated" in text for text in [*parts, page.title(), page.inner_text("h1")])


def test_changed_answers_override_a_win(tmp_path, open_page):
    study = with_changed_answers(recorded_study(tmp_path, baseline=MTP, candidate=PLAIN))
    assert study.comparisons["mtp"].verdict == "faster"
    page = open_page(write_usual_reports(study))

    assert "changes the answers" in page.inner_text("h1")
    assert page.locator(".good").count() == 0
    assert "the the end" in page.locator("pre", has=page.locator("mark")).last.inner_text()


def test_names_stay_text(tmp_path, open_page):
    page = open_page(write_usual_reports(hostile_study(tmp_path)))
    assert page.title().startswith(HOSTILE)
    assert HOSTILE in figure(page, "Tasks an hour").locator(".name").all_inner_texts()
    assert "<img src=x onerror=alert(1)>" in page.inner_text("header")
    assert page.locator("a:not([href^='#'])").count() == 0


def test_a_sweep_fits_and_opens_with_its_fastest_winner(tmp_path, open_page):
    study = recorded_study(tmp_path)
    for index in range(12):
        name, change = f"{index + 5} agents", 1 + (index * 5) % 12
        flags = ["--max-num-seqs", str(index + 5)]
        study.arms[name], study.details[name] = (
            study.arms["mtp"],
            replace(study.details["mtp"], label=name, flags=flags),
        )
        faster = {"verdict": "faster", "interval": (change - 0.1, change + 0.1), "memory_share": None}
        rate = study.comparisons["mtp"].baseline * (1 + change)
        study.comparisons[name] = replace(study.comparisons["mtp"], **faster, change=change, candidate=rate)
    page = open_page(write_usual_reports(ranked(study)))
    assert page.inner_text("h1").startswith("Use 12 agents, with --max-num-seqs 12:")
    assert figure(page, "Ranking").locator("tbody th").all_inner_texts()[::13] == ["1. 12 agents", "14. MTP 1"]
    assert page.locator(".waterfall").count() == 1  # only where a control splits a loss


def test_a_study_in_which_nothing_started_gives_the_causes(tmp_path, open_page):
    study = recorded_study(tmp_path)
    study.arms, study.comparisons, study.ranking, study.recommendation = {}, {}, [], None
    for arm in study.details.values():
        arm.failure = "CUDA out of memory"
    page = open_page(write_usual_reports(study))
    assert page.inner_text("h1").startswith("No recommendation")
    assert page.inner_text("header").count("CUDA out of memory") == 3


def test_a_lost_run_folder_costs_only_its_own_charts(tmp_path):
    study = recorded_study(tmp_path)
    shutil.rmtree(tmp_path / "mtp")
    assert "MTP 1 is left out of the charts over time" in write_usual_reports(study).read_text()


def test_the_smallest_run_folder(tmp_path, open_page):
    page = open_page(page_of_run(shutil.copytree(MTP, tmp_path / "run")))
    assert page.inner_text("h1") == f"{number(read_summary(MTP).tasks_per_hour)} tasks an hour"
    assert figure(page, "Each agent's steps").locator(".y").all_inner_texts() == ["0", "1", "2", "3"]
    assert "no samples" in figure(page, "KV usage").inner_text()


def test_a_run_without_steps_shows_dashes(tmp_path, open_page):
    write_run(tmp_path, Run(info=RunInfo(source="measured", status="failed", agents=4)))
    page = open_page(page_of_run(tmp_path))
    assert page.locator(".tile strong").all_inner_texts() == ["–"] * 4
    assert "failed" in page.inner_text(".bad")


@pytest.mark.parametrize(("agents", "steps_each"), [(2000, 5), (4, 2500)])
def test_a_large_run_gives_a_small_page(tmp_path, open_page, agents, steps_each):
    chance = random.Random(0)
    write_run(tmp_path, steady_run(agents, steps_each, cached=lambda _, step: chance.choice((0, 16 * step))))
    path = page_of_run(tmp_path)
    assert path.stat().st_size < 100_000
    assert ("64 of 2,000 agents are shown" in open_page(path).inner_text("body")) == (agents == 2000)
