import asyncio
import json
import resource

import pytest

import loadgen
from loadgen.core.observer import Observer
from loadgen.core.run_folder import read_run
from loadgen.core.shape import conversations
from loadgen.live.telemetry.exporter import Exporter
from loadgen.workload.sources import make_workload
from tests.mock_vllm import Say, refusal


def talk(name, tokens, *later, delay_s=0):
    """A conversation whose every later step keeps the whole prompt, and waits for the given sub-agents."""
    first = {"segments": [[name, tokens]], "output_tokens": 5, "delay_s": delay_s}
    more = (
        {"keep_tokens": tokens + 32 * index, "segments": [[f"{name}{index}", 32]], "output_tokens": 5} | step
        for index, step in enumerate(later)
    )
    return [first, *more]


@pytest.fixture
def trace(tmp_path):
    """The parent (prompts of 100 tokens) starts two sub-agents, the first of which starts a third; then a fourth."""
    first = talk("a", 200, {"subagents": [talk("b", 300)]})
    steps = talk("p", 100, {"subagents": [first, talk("c", 400, {})], "delay_s": 0.2}, {"subagents": [talk("d", 500)]})
    (path := tmp_path / "own.jsonl").write_text(json.dumps({"family": 0, "steps": steps}))
    return path


@pytest.mark.parametrize("workers", [1, 2])
def test_subagents_run_side_by_side_and_add_steps_but_no_tasks(server, trace, tmp_path, workers):
    server.script = lambda _: asyncio.sleep(0.1, Say())
    load = loadgen.Load(trace=trace, agents=workers)
    summary = loadgen.run(server.url, load, warm_up=False, out=tmp_path / "run", workers=workers)
    run = read_run(tmp_path / "run")
    steps = {step.prompt_tokens: step for step in run.steps}
    assert {tokens: (step.subagent, step.step) for tokens, step in steps.items()} == {
        100: (0, 0),
        132: (0, 1),
        164: (0, 2),
        200: (1, 0),
        232: (1, 1),
        300: (2, 0),
        400: (3, 0),
        432: (3, 1),
        500: (4, 0),
    }
    assert steps[400].start_s < steps[200].end_s
    assert steps[132].start_s > max(steps[232].end_s, steps[432].end_s) + 0.19
    assert (summary.tasks, len(run.tasks), summary.steps, summary.subagents) == (1, 1, 9, 4)
    assert (summary.reuse.full, summary.reusable_tokens) == (1, 96 + 128 + 192 + 384)
    assert run.workload == [make_workload(load).shape(0)]


def test_a_subagent_that_fails_fails_its_task_and_ends_the_others(measure, server, trace):
    server.script = lambda body: refusal(500, "No") if len(body["prompt"]) == 200 else asyncio.sleep(0.1, Say())
    summary = measure(trace=trace)
    assert (summary.tasks, summary.errored, summary.unfinished) == (0, 1, 0)
    assert sorted(len(body["prompt"]) for body in server.steps) == [100, 200, 400]


def test_subagents_are_paced_as_their_parents_are(tmp_path):
    steps = talk("p", 100, {"subagents": [talk("a", 200, {"delay_s": 4}, delay_s=2)]})
    (trace := tmp_path / "own.jsonl").write_text(json.dumps({"family": 0, "steps": steps}))
    shape = make_workload(loadgen.Load(trace=trace, time_scale=0.5, tool_delay=10)).shape(0)
    assert [[step.delay_s for step in steps] for steps in conversations(shape.steps)] == [[0, 10], [1, 12]]


def test_more_subagents_than_the_limit_on_open_files_allows_all_run(measure, server, tmp_path):
    steps = talk("p", 20, {"subagents": [talk(f"s{number}", 20) for number in range(200)]})
    (trace := tmp_path / "own.jsonl").write_text(json.dumps({"family": 0, "steps": steps}))
    server.script = lambda _: asyncio.sleep(0.5, Say())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, limits[1]))
    try:
        assert measure(trace=trace).steps == 202
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_exporter_sets_each_step_against_its_own_conversation(measure, trace):
    exporter = Exporter(port=1)  # never entered, so nothing listens
    measure(trace=trace, observer=exporter.observer("arm", Observer()))
    samples = [sample for family in exporter.collect() for sample in family.samples]
    reuse = {sample.labels["reuse"]: sample.value for sample in samples if sample.name == "loadgen_step_reuse_total"}
    assert reuse == {"full": 4, "one_block_short": 0, "partial": 0, "none": 0}
    assert sum(sample.value for sample in samples if sample.name == "loadgen_tasks_total") == 1
