from itertools import pairwise
from statistics import fmean, median

import pytest

from loadgen.core.shape import shared_tokens
from loadgen.workload.load import Load
from loadgen.workload.sources import make_workload
from loadgen.workload.traces.trace import Trace
from tests.places import SHARED

TRACES = SHARED / "traces"
SHORT_SEED = 262  # its first support task waits for no person


def shapes(name, count=200, **load):
    return list(map(make_workload(Load(tasks=name, **load)).shape, range(count)))


def test_coding_contexts_span_their_range():
    contexts = sorted(task.steps[-1].prompt_tokens + task.steps[-1].output.tokens for task in shapes("coding"))
    assert 30_000 <= contexts[0] < 35_000 < 95_000 < contexts[-1] <= 100_000


def test_support_waits_for_people():
    delays = [step.delay_s for task in shapes("support") for step in task.steps[1:]]
    pauses = [delay for delay in delays if delay > 2]
    assert len(pauses) / len(delays) == pytest.approx(0.54, abs=0.04)
    assert median(pauses) == pytest.approx(15, rel=0.1)


@pytest.mark.parametrize(("name", "prefix"), [("coding", 15_330), ("support", 3400)])
def test_seeded_endless_and_sharing_only_the_prefix(name, prefix):
    first, second = shapes(name, 2)
    assert [first, second] == shapes(name, 2) != shapes(name, 2, seed=1)
    assert shared_tokens(first.steps[-1].prompt, second.steps[-1].prompt) == prefix
    assert make_workload(Load(tasks=name, duration=60)).is_steady
    assert make_workload(Load(tasks=name, rate=60)).shape(10**4).arrival_s > 500_000


@pytest.mark.parametrize(
    ("name", "file"), [("coding", "weka_trace_0002.json"), ("support", "taubench_gpt4o_airline_50.json")]
)
def test_sized_after_the_public_traces(name, file):
    if not (path := TRACES / file).exists():
        pytest.skip(f"needs the public trace {file}")
    trace = Trace(path, Load(trace=path))

    def means(tasks):
        steps = [task.steps for task in tasks]
        growths = (later.prompt_tokens - step.prompt_tokens for each in steps for step, later in pairwise(each))
        replies = (step.output.tokens for each in steps for step in each)
        return fmean(map(len, steps)), fmean(growths), fmean(replies)

    assert means(shapes(name)) == pytest.approx(means(trace.shapes), rel=0.1)


def test_run_sends_seeded_tokens_of_the_shapes_lengths(measure):
    summary = measure(tasks="support", seed=SHORT_SEED)
    (task,) = shapes("support", 1, seed=SHORT_SEED)
    assert (summary.tasks, summary.prompt_tokens) == (1, sum(step.prompt_tokens for step in task.steps))
