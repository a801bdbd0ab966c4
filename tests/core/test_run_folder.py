import json
import shutil
from pathlib import Path

import pytest

from loadgen import InputError, read_summary
from loadgen.core.records import Run, RunInfo, Sample, StepRecord, TaskRecord
from loadgen.core.run_folder import RunWriter, new_folder, read_run, write_run
from loadgen.core.shape import Segment, StepShape, StepSize, TaskShape, growing_task

FORMAT_1 = Path(__file__).with_name("format-1")  # as loadgen 0.1.0 wrote it: never write it again


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def edit(path, change):
    path.write_text(change(path.read_text()))


def test_a_folder_of_format_1_always_opens():
    summary = read_summary(FORMAT_1)
    assert (summary.source, summary.status, summary.agents, summary.block_size) == ("simulated", "finished", 2, 800)
    assert (summary.tasks, summary.steps, summary.prompt_tokens, summary.cached_tokens) == (2, 13, 32_562, 3200)
    assert (summary.solved, summary.preemptions, summary.kv_usage.peak, summary.tool_calls) == (2, 0, 1, 16)
    figures = (summary.tasks_per_hour, summary.joules_per_task, summary.acceptance_rate, summary.reuse.none)
    assert figures == pytest.approx((403.54, 3399.6, 0.8088, 9 / 11), rel=1e-4)


def test_every_record_comes_back_as_it_was_written(tmp_path):
    sizes = [StepSize(100, 10), StepSize(150, 10, delay_s=2.5)]
    first = (Segment("system", 50), Segment("a", 50))
    rewritten = (Segment("system", 50), Segment("a", 20), Segment("summary", 5))
    run = Run(
        info=RunInfo(source="measured", agents=2, card="H100 ×8"),
        steps=[StepRecord(task=0, step=0, start_s=0, latency_s=1, cached_tokens=0, error="é\n\u2028")],
        tasks=[TaskRecord(task=0, arrival_s=0, end_s=1, outcome="errored", solved=False)],
        samples=[Sample(time_s=1, running=0)],
        workload=[
            growing_task(0, "f", 40, sizes, arrival_s=0.0),
            growing_task(1, "f", 40, sizes, scripted=True),
            TaskShape(2, 7, (StepShape(first, Segment("x", 5)), StepShape(rewritten, Segment("y", 5)))),
        ],
    )
    write_run(tmp_path, run)
    assert read_run(tmp_path) == run
    forms = ["prefix_tokens" in line for line in (tmp_path / "workload.jsonl").read_text().splitlines()]
    assert forms == [True, True, False]


def test_a_record_can_be_read_as_soon_as_it_is_added(tmp_path):
    with RunWriter(tmp_path, RunInfo(source="measured", agents=1, status="running")) as writer:
        writer.add(StepRecord(task=0, step=0, start_s=0, latency_s=1))
        summary = read_summary(tmp_path)
    assert (summary.status, summary.steps, summary.unfinished) == ("incomplete", 1, 1)


def test_no_run_is_overwritten(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    for taken in (folder, folder / "run.json"):
        with pytest.raises(InputError, match="Give --out a new name"):
            new_folder(taken, "graded")
    assert len({new_folder(None, "graded") for _ in range(3)}) == 3


def test_keys_of_a_later_version_are_ignored(folder):
    for path in folder.glob("*.jsonl"):
        edit(path, lambda text: text.replace("}\n", ', "later": [1]}\n'))
    edit(folder / "run.json", lambda text: json.dumps(json.loads(text) | {"later": {}}))
    assert read_run(folder) == read_run(FORMAT_1)


def test_a_windows_copy_reads_the_same(folder):
    for path in folder.iterdir():
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert read_run(folder) == read_run(FORMAT_1)


def test_outcomes_are_derived_where_they_are_absent(folder):
    for name in ("tasks.jsonl", "samples.jsonl"):
        (folder / name).unlink()
    assert read_summary(folder).tasks == 2
    edit(folder / "steps.jsonl", lambda text: "".join(text.splitlines(keepends=True)[:-1]))
    summary = read_summary(folder)
    assert (summary.tasks, summary.unfinished, summary.partial) == (1, 1, True)


def test_a_line_cut_by_a_crash_is_left_out(folder):
    edit(folder / "steps.jsonl", lambda text: text + '{"task":9,"ste')
    summary = read_summary(folder)
    assert summary.steps == 13
    assert "cut short" in " ".join(summary.warnings)


def test_a_finished_run_that_lost_steps_does_not_pass_for_whole(folder):
    edit(folder / "steps.jsonl", lambda text: "".join(text.splitlines(keepends=True)[:-2]))
    with pytest.raises(InputError, match=r"steps\.jsonl lacks steps of task"):
        read_summary(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("run.json", lambda text: text.replace('"format": 1', '"format": 2'), "format 2.*Upgrade loadgen"),
        ("run.json", lambda text: text.replace('"format": 1,', ""), r'run\.json is not .* lacks "format": 1'),
        ("run.json", lambda text: text.replace('"agents": 2', '"agents": 0'), r"run\.json.*agents"),
        ("run.json", lambda text: text[:40], r"run\.json"),
        ("steps.jsonl", lambda text: "{\n" + text, r"steps\.jsonl, line 1"),
        ("steps.jsonl", lambda text: text.replace('"latency_s":', '"latency_s":-'), "line 1.*latency_s"),
        ("steps.jsonl", lambda text: text + text, "stands twice"),
        ("tasks.jsonl", lambda text: text + text, "stands twice"),
        ("workload.jsonl", lambda text: text + text, "stands twice"),
    ],
)
def test_a_spoilt_file_is_named(folder, name, change, message):
    edit(folder / name, change)
    with pytest.raises(InputError, match=message):
        read_summary(folder)


def test_a_byte_that_is_not_utf8_is_placed(folder):
    (folder / "samples.jsonl").write_bytes(b'{"time_s":1}\n{"time_s":2,"note":"\xe9"}\n')
    with pytest.raises(InputError, match=r"samples\.jsonl, line 2 is not UTF-8"):
        read_summary(folder)
