"""Each public function gives what its command prints with --json, also in a notebook."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import loadgen
from loadgen import Load
from tests.lossless.planted import PlantedServer, over_http
from tests.mock_vllm import for_ever
from tests.places import ROOT
from tests.warehouse import FAMILY, solver

pytestmark = pytest.mark.usefixtures("bare_machine")

SERVER = ("--model", "qwen3-8b", "--card", "l40s")
SCENARIO = f"""
model: qwen3-8b
card: l40s
workload: {{tasks: {FAMILY}, limit: 8}}
plain_benchmark: false
arms: {{base: "", fp8: --kv-cache-dtype fp8}}
"""
RELEASED_NAMES = """
Action Call Comparison Endpoint Goals InputError Interrupted Load LoadgenError Metering Plan Sampling
ServerError Study Summary Sweep Task ToolError calibrate compare compare_lossless inspect_trace plan read_study
read_summary record_lossless run run_study serve simulate"""


def simulated(out, **keywords):
    return loadgen.simulate("qwen3-8b", Load(tasks=FAMILY, limit=8), card="l40s", out=out, **keywords)


def printed_instead(command, name, *arguments):
    """What the command prints when it writes to the folder `out` that Python has just used."""
    shutil.rmtree("out")
    return command(name, "--out", "out", "--json", *arguments).json


def test_every_released_name_is_there_and_so_is_every_new_one():
    assert set(RELEASED_NAMES.split()) <= set(loadgen.__all__)
    assert all(callable(getattr(loadgen, name)) for name in loadgen.__all__)
    page = (ROOT / "docs/reference/python.md").read_text()
    assert [name for name in loadgen.__all__ if f"`{name}" not in page] == []


def test_the_version_is_the_commands(command):
    build = os.environ.get("EXPECTED_BUILD", "not compiled")  # test_package.py runs this file on the compiled one
    assert command("--version").out.startswith(f"loadgen {loadgen.__version__} ({build}), which simulates vLLM 0.32,")


def test_simulate_as_the_released_docs_call_it(command):
    flags = ["--kv-cache-dtype", "fp8"]
    summary = loadgen.simulate("qwen3-8b", loadgen.Load(agents=8, limit=8), card="l40s", vllm_flags=flags, out="out")
    assert summary.tasks_per_hour > 0 and summary.calibration.status and summary.reuse
    assert summary.as_json() == printed_instead(command, "simulate", *SERVER, "--agents", 8, "--limit", 8, "--", *flags)


def test_compare(command):
    simulated("a"), simulated("b", vllm_flags="--max-num-seqs 1")
    comparison = loadgen.compare("a", "b", control=None, html="ours.html")
    assert comparison.as_json() == command("compare", "a", "b", "--json", "--html", "theirs.html").json
    assert Path("ours.html").read_text() == Path("theirs.html").read_text()
    assert comparison.change < 0 and comparison.verdict and comparison.memory_share is None
    assert comparison.interval is None or len(comparison.interval) == 2


def test_plan_with_one_item_where_a_list_is_expected(command):
    sweep = loadgen.Sweep(agents=[2], speculation="none", kv_dtypes="auto", map=False)
    plan = loadgen.plan(
        "qwen3-8b",
        Load(tasks=FAMILY, limit=8),
        cards="l40s",
        vllm_flags="--max-model-len 8192",
        sweep=sweep,
        goals=loadgen.Goals(demand=20_000),
        workers=1,
        out="out",
    )
    assert min(plan.advice[0].cards_needed) >= 1 and plan.rows[0].summary.tasks_per_hour > 0
    assert Path("out/report.html").exists()
    assert "<td>l40s</td>" in plan._repr_html_()
    assert plan.as_json() == loadgen.read_plan("out").as_json() == command("report", "out", "--json").json
    options = "--agents 2 --speculation none --kv-dtypes auto --no-map --limit 8 --demand 20000 --workers 1"
    printed = printed_instead(
        command, "plan", *SERVER, "--tasks", FAMILY, *options.split(), "--", "--max-model-len 8192"
    )
    assert plan.as_json() == printed


def test_study(command):
    Path("mine.yaml").write_text(SCENARIO)
    study = loadgen.run_study("mine.yaml", simulate=True, out="out")
    assert {"report.html", "report.md", "report.csv"} <= {path.name for path in Path("out").iterdir()}
    assert "<td>fp8</td>" in study._repr_html_()
    assert study.as_json() == loadgen.read_study("out").as_json() == loadgen.write_report("out").as_json()
    assert study.as_json() == printed_instead(command, "study", "mine.yaml", "--simulate")


def test_inspect(command):
    assert loadgen.inspect_trace(FAMILY, agents=8).as_json() == command("inspect", FAMILY, "--agents", 8, "--json").json


def test_calibrate_one_run_with_one_string_of_flags(command, server):
    server.script, server.max_model_len = solver, 8192
    loadgen.run(server.url, Load(tasks=FAMILY, limit=4), out="run", warm_up=False)
    profile = loadgen.calibrate("run", "qwen3-8b", card="l40s", vllm_flags="--max-num-seqs 8")
    line = "VLLM_NO_USAGE_STATS=1 vllm serve qwen3-8b --max-num-seqs 8"
    assert profile.as_json() == command("calibrate", "run", *SERVER, "--out", "p.json", "--json", "--", line).json


def test_lossless(command):
    with over_http(PlantedServer()) as url:
        recording = loadgen.record_lossless(url, "a", limit=1)
        printed = command("lossless", "record", "--url", url, "--limit", 1, "--out", "b", "--json").json
    assert recording.as_json().keys() == printed.keys()
    assert loadgen.compare_lossless("a", "b").as_json() == command("lossless", "compare", "a", "b", "--json").json


def test_a_run_its_steps_and_its_page(command, server):
    server.script = solver
    summary = loadgen.run(
        server.url, Load(tasks=FAMILY, limit=3), out="out", warm_up=False, vllm_flags="VLLM_A=1 --max-num-seqs 8"
    )
    assert json.loads(Path("out/run.json").read_text())["server"]["args"] == ["VLLM_A=1", "--max-num-seqs", "8"]
    assert summary.as_json() == command("report", "out", "--json", "--html", "theirs.html").json
    assert loadgen.write_report("out", "ours.html") == loadgen.read_summary("out") == summary
    assert Path("ours.html").read_text() == Path("theirs.html").read_text()

    steps, lines = loadgen.read_steps("out"), Path("out/steps.jsonl").read_text().splitlines()
    assert (len(steps), len({tuple(step) for step in steps})) == (6, 1)
    assert all(json.loads(line).items() <= step.items() for line, step in zip(lines, steps, strict=True))


def test_a_notebooks_table_holds_the_figures_and_keeps_names_as_text():
    summary = simulated("<b>")
    summary.warnings = ["<script>"]
    page = summary._repr_html_()
    assert f"<td>tasks_per_hour</td><td>{summary.tasks_per_hour:,.0f}</td>" in page
    assert "<b>" not in page and "<script>" not in page and "&lt;script&gt;" in page


def test_a_load_takes_numpys_numbers_and_a_list_of_families():
    assert Load(agents=np.int64(8), limit=1e3, tasks=[Path("a.py"), "b"]) == Load(agents=8, limit=1000, tasks="a.py,b")
    assert type(Load(agents=np.int64(8)).agents) is int
    for wrong in ({"agents": "8"}, {"agents": 2.5}, {"limit": 10**400}, {"duration": float("nan")}):
        with pytest.raises(loadgen.InputError, match=f"--{next(iter(wrong))}"):
            Load(**wrong)


def test_one_gpu_is_one_item():
    assert loadgen.Metering(gpus="10").cards == ["10"]


def as_jupyter_runs(cell):
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(cell)
    finally:
        loop.close()


@pytest.mark.parametrize("run_cell", [as_jupyter_runs, asyncio.run])
def test_a_run_inside_a_running_loop_ends_or_is_interrupted_with_its_results(server, measure, run_cell):
    async def cell(**load):
        handler = signal.getsignal(signal.SIGINT)
        try:
            return measure(**load)
        except loadgen.Interrupted as interruption:
            return loadgen.read_summary(interruption.folder)
        finally:
            assert signal.getsignal(signal.SIGINT) is handler

    def until_ctrl_c(body):
        if len(server.steps) < 7:
            return solver(body)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return for_ever()

    server.script = solver
    assert run_cell(cell()).solved == 1
    server.script = until_ctrl_c
    partial = run_cell(cell(limit=100))
    assert (partial.status, partial.tasks) == ("interrupted", 2)


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_during_an_import_is_quiet(module):
    program = (
        "import signal, sys, runpy\n"
        f"sys.addaudithook(lambda kind, of: kind == 'import' and of[0] == {module!r} and signal.raise_signal(2))\n"
        "runpy.run_module('loadgen', run_name='__main__')"
    )
    ended = subprocess.run([sys.executable, "-c", program, "simulate", *SERVER], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.strip()) == (130, "")
