import pytest

from loadgen import Load, inspect_trace
from loadgen.core.shape import shared_tokens
from loadgen.workload.sources import make_workload
from tests.places import SHARED
from tests.workload.traces.samples import sent, shapes, warned

FOLDER = SHARED / "traces"
MLPERF, TAU = FOLDER / "mlperf_agentic_coding_5.jsonl", FOLDER / "taubench_gpt4o_airline_50.json"
WEKA, MOONCAKE = FOLDER / "weka_trace_0002.json", FOLDER / "mooncake_conversation_1000.jsonl"

pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="the public traces are not part of the project")


def test_mlperf():
    found = inspect_trace(MLPERF)
    assert (found.format, found.tasks, found.steps, round(found.delay_s, 3)) == ("mlperf", 5, 227, 25.718)
    workload = make_workload(Load(trace=MLPERF))
    last_prompts = [sent(workload.open(task))[-1].messages for task in range(5)]
    assert sum(message["role"] == "tool" for messages in last_prompts for message in messages) == 230 - 5


def test_tau_bench():
    found = inspect_trace(TAU)
    assert (found.format, found.tasks, found.steps, found.cut_steps) == ("tau-bench", 50, 642, 0)
    assert warned(found, "define none")


def test_kv_cache_tester():
    found = inspect_trace(WEKA)
    assert (found.tasks, found.steps, found.prompt_tokens, found.output_tokens) == (1, 33, 1_508_817, 18_463)
    assert found.delay_s == 1778
    steps = make_workload(Load(trace=WEKA)).shape(0).steps
    kept = {n + 1: shared_tokens(steps[n - 1].prompt, steps[n].prompt) / 64 for n in range(1, 33)}
    lost = {n: blocks for n, blocks in kept.items() if blocks != steps[n - 2].prompt_tokens // 64}
    assert lost == {8: 548, 18: 237, 19: 687, 25: 863}


def test_mooncake():
    found = inspect_trace(MOONCAKE)
    assert (found.tasks, found.steps, found.prompt_tokens, found.output_tokens) == (1000, 1000, 13_732_944, 349_357)
    tasks = shapes(make_workload(Load(trace=MOONCAKE)))
    assert (len({task.arrival_s for task in tasks}), tasks[-1].arrival_s) == (111, 330)
    assert sum(task.steps[0].prompt_tokens > 32_768 for task in tasks) == 91
    segments = [segment for task in tasks for segment in task.steps[0].prompt]
    assert len({(name, start) for name, tokens in segments for start in range(0, tokens, 512)}) == 21_514
