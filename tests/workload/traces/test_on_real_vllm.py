import json
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

import loadgen
from loadgen import Load, Sampling
from loadgen.core.records import Run, RunInfo
from loadgen.core.run_folder import read_run
from loadgen.sim.engine.batch import EMPTY
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import FullGroup
from loadgen.sim.fleet.agents import Fleet, run_agents
from loadgen.workload.sources import make_workload
from tests.real_vllm import SMALL_MODEL, cpu_vllm
from tests.workload.traces.samples import (
    RECORDS,
    TOOLS,
    call,
    dialogue,
    hashed,
    requests_of,
    say,
    shapes,
    warned,
    words,
    write,
)

pytestmark = pytest.mark.vllm

REWRITES = "chat template rewrites"


class AnyCost:
    idle_watts = 0.0
    holds_until = 0
    waits_for_longest_from = float("inf")

    def price(self, batch, backlog_s):
        return 0.0, 0.0 if batch == EMPTY else 0.01, 0.0

    def frontend_s(self, prompt_tokens):
        return 0.0


@pytest.fixture(scope="module")
def url():
    with cpu_vllm("--chat-template", Path(__file__).with_name("rewriting.jinja"), "--block-size", "32") as url:
        yield url


def measure(url, folder, load, **template_options):
    sampling = Sampling(max_tokens=12, extra_body={"chat_template_kwargs": template_options})
    summary = loadgen.run(url, load, sampling=sampling, out=folder / "run", warm_up=False)
    return summary, read_run(folder / "run")


def simulated(tasks, measured):
    server, run = measured.info.server, Run(info=RunInfo(source="simulated", agents=1))
    config = EngineConfig(
        groups=(FullGroup(block_size=server.block_size),), blocks=server.blocks, max_model_len=server.max_model_len
    )
    run_agents(tasks, Fleet(config, AnyCost()), run, agents=1)
    return run


def counts(run):
    return [(step.prompt_tokens, step.output_tokens, step.cached_tokens) for step in run.steps]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("kv-cache-tester", [(400, 4, 0), (700, 4, 384), (600, 4, 256)]),
        ("mooncake", [(600, 4, 0), (1100, 4, 512), (1200, 4, 1024)]),
        ("workload", [(370, 30, 0), (470, 30, 384), (570, 30, 480), (370, 30, 288), (470, 30, 384), (570, 30, 480)]),
    ],
)
def test_token_ids_have_the_recorded_lengths_and_sharing_and_the_simulator_agrees(url, tmp_path, name, expected):
    load = Load(trace=write(tmp_path, RECORDS[name]), agents=1, time_scale=0)
    summary, run = measure(url, tmp_path, load)
    assert counts(run) == expected == counts(simulated(shapes(make_workload(load)), run))
    assert not warned(summary, "no token ids")


def test_a_task_beyond_the_context_is_reported(url, tmp_path):
    records = [{"requests": [hashed(64, [0]), hashed(9600, range(150))]}, {"requests": [hashed(64, [0])]}]
    summary, _ = measure(url, tmp_path, Load(trace=write(tmp_path, records), agents=1))
    assert (summary.tasks, summary.too_long, summary.errored) == (1, 1, 0)


def test_text_with_a_cut_and_broken_arguments_leaves_a_shape_that_simulates_alike(url, tmp_path):
    first, second = dialogue("a", calls=3, size=60), dialogue("b", size=60)
    second[2] = call("b0", '{"cut sho')
    log = requests_of(first) + requests_of(second)
    log[3]["messages"][3] = say("tool", "Cleared.", tool_call_id="a0")
    summary, run = measure(url, tmp_path, Load(trace=write(tmp_path, log), agents=1, tokenizer=SMALL_MODEL))
    assert (summary.tasks, summary.steps, summary.reuse.full) == (2, 7, 1)
    assert [step.shared_tokens is not None for step in run.steps] == [False] * 3 + [True] + [False] * 3
    assert not warned(summary, "chat template")
    for real, again in zip(counts(run), counts(simulated(run.workload, run)), strict=True):
        assert real[:2] == again[:2] and abs(real[2] - again[2]) <= 32


def test_natural_replies_and_a_template_that_drops_reasoning(url, tmp_path):
    summary, run = measure(url, tmp_path, Load(trace=write(tmp_path, RECORDS["mlperf"]), natural=True, time_scale=0))
    assert (summary.workload, summary.steps, summary.errored) == ("natural", 6, 0)
    assert all(step.forced_tokens is None for step in run.steps)
    assert warned(summary, REWRITES)


def test_a_generation_prompt_that_history_lacks_is_no_rewrite(url, tmp_path):
    trace = write(tmp_path, [{"messages": dialogue("a"), "tools": TOOLS}])
    summary, _ = measure(url, tmp_path, Load(trace=trace), open_with_thought=True)
    assert summary.tasks == 1 and not warned(summary, "chat template")


@pytest.mark.parametrize("shorten", [False, True])
def test_the_template_is_checked_on_the_suite(url, tmp_path, shorten):
    summary, _ = measure(url, tmp_path, Load(limit=1, agents=1, max_steps=3), shorten_results=shorten)
    assert warned(summary, "chat template") == warned(summary, REWRITES) == shorten


BODIES = {
    "chat/completions": lambda system, said: {"messages": [say("system", system), *said], "max_tokens": 2},
    "messages": lambda system, said: {"system": system, "messages": said, "max_tokens": 2},
    "responses": lambda system, said: {"instructions": system, "input": said, "max_output_tokens": 2},
}


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(("cause", "stream"), [(None, True), ("system_changed", False), ("cache_salt", False)])
def test_the_best_case_of_a_log_is_what_the_server_cached(url, tmp_path, route, cause, stream):
    said, log = [], []
    for step in range(4):
        system = f"{route} {cause}. {words(1, 100)} Time: {step * (cause == 'system_changed')}. {words(2, 100)}"
        said += [say("user", words(step, 40))]
        body = BODIES[route](system, list(said)) | {"model": SMALL_MODEL, "stream": stream}
        body |= {"stream_options": {"include_usage": True}} if stream and route == "chat/completions" else {}
        body |= {"cache_salt": f"{route[0]}{step}"} if cause == "cache_salt" else {}
        request = Request(f"{url}/v1/{route}", json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urlopen(request) as response:
            log.append({"request": body, "response": response.read().decode()})
        said += [say("assistant", f"Noted {step}.")]
    found = loadgen.inspect_trace(write(tmp_path, log), block_size=32)
    assert (found.tasks, found.token_counts, found.server_misses) == (1, "recorded", [])
    assert [miss.cause for miss in found.misses] == ([cause] if cause else [])
    stretch = 0.15 if cause == "system_changed" else 0  # up to 256 characters before a change count as changed
    assert 0 <= found.recorded_cached_fraction - found.best_cached_fraction <= stretch
