"""vllm_outcomes/ holds what each release's own scheduler did: lines from `benchmarks.scheduler_exact --record`."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from random import Random

import msgspec
import pytest

from benchmarks.scheduler_cases import KINDS, OUTPUT, Case, random_case
from benchmarks.scheduler_exact import CreditVerifier, EvenSteps, Outcome, simulate
from loadgen.core.shape import Segment, StepShape, TaskShape
from loadgen.core.vllm.releases.release import NEWEST, OLDEST, RELEASES
from loadgen.sim.engine.config import EngineConfig, HostTier
from loadgen.sim.engine.engine import Engine
from loadgen.sim.engine.groups import FullGroup, StateGroup

FILES = sorted(Path(__file__).with_name("vllm_outcomes").glob("*.jsonl"))
RECORDED = [
    msgspec.json.decode(line, type=tuple[str, Case, Outcome])
    for file in FILES
    for line in file.read_bytes().splitlines()
]
HYBRID = EngineConfig(groups=(StateGroup(block_size=64), FullGroup(block_size=64)), blocks=100, max_model_len=1000)


class GpuAndHost(EvenSteps):
    def __init__(self, gpu_s, host_s):
        self.gpu_s, self.host_s = gpu_s, host_s

    def price(self, batch, backlog_s):
        late_s = max(0.0, self.host_s - backlog_s)
        return (late_s, max(0.0, self.gpu_s - late_s), 100.0) if any(msgspec.structs.astuple(batch)) else (0.0,) * 3


def answered(engine, *prompt, output):
    request = engine.add(prompt, output)
    while engine.busy:
        engine.step(engine.now_s + 1)
    return request


@pytest.mark.parametrize(
    ("case", "expected"),
    [pytest.param(case, expected, id=f"{case.release}-{name}") for name, case, expected in RECORDED],
)
def test_every_request_fares_as_it_did_in_vllm(case, expected):
    assert simulate(case) == expected == simulate(case, jump=False)


def with_replies_of_its_own(task):
    """The oracle's model gives every request the same reply, and the quickest jumps need one that is private."""

    def renamed(segments):
        pairs = pairwise([Segment("", 0), *segments])
        return [each._replace(id=f"{before.id}:out") if each.id == OUTPUT else each for before, each in pairs]

    texts = [renamed([*step.prompt, step.output]) for step in task.steps]
    return TaskShape(task.task, task.family, tuple(StepShape(tuple(text[:-1]), text[-1]) for text in texts))


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_jumps_change_nothing_with_private_replies_and_a_small_host(kind, offload, monkeypatch):
    sized = Case.engine

    def with_small_host(case):
        engine = sized(case)
        return replace(engine, host=engine.host and replace(engine.host, chunks=1 + engine.host.chunks // 10))

    monkeypatch.setattr(Case, "engine", with_small_host)
    for seed in range(8 if kind.startswith("window") else 2):
        case = random_case(kind, seed, Random(seed).choice(list(RELEASES.values())), offload=offload)
        case.tasks = list(map(with_replies_of_its_own, case.tasks))
        assert simulate(case) == simulate(case, jump=False), seed


def test_the_watermark_goes_with_the_last_running_request_though_its_blocks_are_freed_later():
    config = EngineConfig(blocks=100, max_model_len=1500, watermark=0.1, host=HostTier(chunks=1, chunk_s=1))
    engine = Engine(config, EvenSteps(), lambda _: CreditVerifier(()))
    first = engine.add((Segment("short", 10),), Segment("reply", 5), max_tokens=50)
    second = answered(engine, Segment("long", 92 * 16), output=Segment("answer", 2))
    assert second.admitted_s == first.end_s


def test_every_release_has_recorded_outcomes():
    assert {case.release for _, case, _ in RECORDED} == set(RELEASES)


@pytest.mark.parametrize(("version", "repeats", "hit"), [("0.34", True, 64), ("0.35", True, 256), ("0.35", False, 64)])
def test_a_hybrid_resumes_inside_its_last_reply_only_if_the_prompt_repeats_it(version, repeats, hit):
    engine = Engine(replace(HYBRID, rules=RELEASES[version].scheduler), EvenSteps(), lambda _: CreditVerifier(()))
    task, reply = Segment("task", 100), Segment("reply", 200)
    answered(engine, task, output=reply)
    request = answered(engine, task, reply if repeats else Segment("summary", 200), Segment("tool", 9), output=reply)
    assert request.cached_tokens == hit


@pytest.mark.parametrize("depth", [2, 3, 5])
@pytest.mark.parametrize(("gpu_s", "host_s"), [(0.01, 0.002), (0.01, 0.02)])
def test_steps_follow_at_the_pace_of_the_slower_of_gpu_and_host_at_any_depth(depth, gpu_s, host_s):
    config = replace(HYBRID, rules=NEWEST.scheduler, async_scheduling_depth=depth)
    engine = Engine(config, GpuAndHost(gpu_s, host_s), lambda _: CreditVerifier(()))
    request = answered(engine, Segment("task", 10), output=Segment("reply", 500))
    assert request.end_s == pytest.approx(500 * max(gpu_s, host_s), rel=0.01)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("release", [OLDEST, NEWEST], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_requests_that_are_aborted_at_any_moment_give_back_every_block(kind, release, offload):
    case = random_case(kind, 0, release, offload=offload)
    engine = Engine(case.engine(), EvenSteps(), lambda _: CreditVerifier([0.5]))
    requests = [engine.add(step.prompt, step.output) for task in case.tasks for step in task.steps]
    for request in requests[::2] + requests[1::2]:
        engine.step(engine.now_s + 0.003)
        engine.abort(request)
    engine.step(engine.now_s + 1)
    pool = engine.scheduler.cache.pool
    assert not engine.busy
    assert pool.free == pool.capacity
