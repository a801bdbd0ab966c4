import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from time import sleep

import pytest

from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import InputError, Interrupted
from loadgen.planning.capacity import Capacities
from loadgen.planning.options import Goals
from loadgen.planning.results import read_plan
from loadgen.report.files import write_usual_reports
from tests.local_ray import local_ray
from tests.report.browser import chromium, open_page  # noqa: F401

PLAN = ["plan", "--model", "qwen3.5-27b-int4", "--card", "rtx-4090"]


def test_json_csv_and_page(command, write_trace):
    ended = command(
        *PLAN,
        "--card",
        "l4",
        "--trace",
        write_trace(),
        "--agents",
        "2,1",
        "--limit",
        8,
        "--no-map",
        "--out",
        "p",
        "--json",
    )
    assert ended.status == 0
    assert ended.json == json.loads(Path("p/plan.json").read_text())
    rows = ended.json["rows"]
    assert [(row["speculation"], row["agents"]) for row in rows[:8]] == [
        (speculation, agents) for speculation in ("none", "mtp-1", "mtp-3", "ngram-3") for agents in (1, 2)
    ]
    assert all(row.keys() >= {"card", "fits", *Summary.__struct_fields__} for row in rows)
    assert {row["fits"] for row in rows} == {True, False}
    with Path("p/report.csv").open(encoding="utf-8-sig") as file:
        lines = list(csv.DictReader(file))
    assert [line["tasks_per_hour"] for line in lines] == [str(row["tasks_per_hour"] or "") for row in rows]
    assert ended.json["advice"][0]["card"] in Path("p/report.html").read_text()


def test_text_answers_every_question(command, write_trace):
    goals = ["--max-ttft", 5, "--demand", 4000, "--card-price", "rtx-4090=0.5", "--kwh-price", 0.3]
    ended = command(
        *PLAN, "--trace", write_trace(), "--agents", "1,2", "--speculation", "none,MTP-1", "--no-search", *goals
    )
    assert "4,000 tasks an hour need" in ended.out.splitlines()[0]
    topics = ("The line to serve", "More and fewer agents", "Speculation", "Cost", "Accuracy", "Check it on the card")
    assert [topic for topic in topics if topic not in ended.out] == []
    assert "simulated, without a profile" in " ".join(ended.out.split())


@pytest.mark.parametrize(
    "bad",
    [
        ("--agents", "1-4"),
        ("--card-price", "$2"),
        ("--headroom", "20"),
        ("--demand", "nan"),
        ("--workers", "0"),
        ("--api-price", "3,15"),
        ("--busy-hours", "800"),
    ],
)
def test_bad_values(command, write_trace, bad):
    ended = command(*PLAN, "--trace", write_trace(), *bad)
    assert (ended.status, ended.out) == (2, "")
    assert bad[0] in ended.err


def test_the_page(small_plan, open_page, tmp_path):  # noqa: F811
    name = "<script>alert(1)</script>"
    card = tmp_path / "card.yaml"
    card.write_text(f"name: '{name}'\nmemory_gib: 24\nbandwidth_gb_s: 900\ntflops: 150\nwatts: 300\n")
    result = small_plan(cards=[card, "l4"], sweep={"map": True}, goals=Goals(demand=5000))
    page = open_page(write_usual_reports(result))
    assert name in page.locator("h1").inner_text()
    mtp_map = result.advice[0].mtp_map
    squares = page.locator("table.heat").first.locator("td[title]")
    assert squares.count() == len(mtp_map.strips) * len(mtp_map.sizes)
    assert page.locator("pre").first.inner_text().strip() == result.advice[0].command
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def interrupt(stage, done, total):
    if done == total - 1:
        raise KeyboardInterrupt


def test_an_interrupted_plan_keeps_its_rows_and_goes_on_from_them(small_plan, monkeypatch):
    with pytest.raises(Interrupted) as interruption:
        small_plan(progress=interrupt)
    saved = read_plan(folder := interruption.value.folder)
    assert (saved.status, len(saved.rows), saved.advice) == ("interrupted", 3, [])
    assert "interrupted after 3 rows" in write_usual_reports(saved).read_text()

    whole, simulated, simulate = small_plan(), [], Capacities.run
    monkeypatch.setattr(Capacities, "run", lambda *arguments: simulated.append(arguments[1:3]) or simulate(*arguments))
    assert small_plan(out=folder).rows == whole.rows
    assert not {(row.speculation, row.agents) for row in saved.rows} & {
        (candidate.speculation, load)
        for candidate, load in simulated
        if candidate.setup.extra_bytes is None and not candidate.acceptance
    }
    with pytest.raises(InputError, match="already exists"):
        small_plan(out=folder)


def test_a_resumed_plan_reuses_nothing_that_a_change_outdates(small_plan):
    with pytest.raises(Interrupted) as interruption:
        small_plan(progress=interrupt)
    changed = {"load": {"tool_delay": 2.0}}
    assert small_plan(out=interruption.value.folder, **changed).rows == small_plan(**changed).rows


def test_a_plan_resumes_as_the_release_that_it_began_with(small_plan):
    with pytest.raises(Interrupted) as interruption:
        small_plan(progress=interrupt)
    resumed = small_plan(out=interruption.value.folder, vllm_version=None)
    assert (resumed.vllm_version, resumed.rows) == ("0.32", small_plan().rows)


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_process_is_left_behind(write_trace, tmp_path, ending, status):
    arguments = [*PLAN, "--trace", write_trace(), "--agents", "900,1000", "--workers", "2", "--out", tmp_path / "plan"]
    with subprocess.Popen(
        [sys.executable, "-m", "loadgen", *arguments], stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while len(workers := children.read_text().split()) < 2:
            assert process.poll() is None
            sleep(0.02)
        (os.killpg if ending == signal.SIGINT else os.kill)(process.pid, ending)
        _, errors = process.communicate(timeout=120)  # the workers hold the pipe for as long as they live
    assert process.returncode == status
    assert "Traceback" not in errors
    if ending == signal.SIGINT:
        assert not any(map(is_running, workers))


def test_workers_and_ray_give_the_same_plan(small_plan):
    def figures(**where):
        result = small_plan(load={"limit": 8}, sweep={"map": True, "agents": [2]}, **where)
        return result.rows, result.advice[0].mtp_map

    alone = figures()
    assert figures(workers=2) == alone
    with local_ray() as (address, _):
        assert figures(workers=None, ray=address) == alone
