"""The steady window, from a log to a verdict, on the simulator."""

import json
from itertools import count
from pathlib import Path

import msgspec
import pytest

import loadgen
from loadgen import InputError, Load, read_summary
from loadgen.analysis.run.summarize import summarize
from loadgen.core.run_folder import line_of, read_run, write_run
from loadgen.core.shape import Segment, StepShape, TaskShape
from loadgen.core.warnings import Kind, of_kind
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.simulation import Simulation
from loadgen.workload.sources import sessions_of
from loadgen.workload.traces.inspection import inspect_trace
from tests.workload.traces.samples import hashed

MODEL, CARD = "llama-3.1-8b", "h100-sxm"
SMALL_CACHE = "--kv-cache-memory-bytes 4000000000 --max-model-len 24000"


@pytest.fixture
def simulate(tmp_path):
    numbers = count()

    def simulate(flags="", card=CARD, like=None, **load):
        out = tmp_path / f"run-{next(numbers)}"
        return loadgen.simulate(MODEL, Load(**load), card=card, vllm_flags=flags, like=like, out=out)

    return simulate


def log(folder, lengths=(4, 9, 15, 30), pause_s=1.0, growth=640):
    """Sessions of these numbers of steps. The first has one pause of `pause_s`."""
    folder.mkdir()
    for number, steps in enumerate(lengths):
        sizes = [2048 + growth * step for step in range(steps)]
        waits = [0, pause_s if number == 0 else 1, *[0.5] * steps]
        requests = [
            hashed(size, range(size // 64), out=40 + 50 * (step % 5), think_time=waits[step])
            for step, size in enumerate(sizes)
        ]
        session = {"id": str(number), "block_size": 64, "hash_id_scope": "local", "requests": requests}
        (folder / f"{number}.json").write_text(json.dumps(session))
    return folder


@pytest.mark.parametrize("flags", ["", SMALL_CACHE], ids=["roomy", "full"])
def test_the_window_gives_the_rate_of_a_full_replay(tmp_path, simulate, flags):
    trace = log(tmp_path / "log")
    summary, setup = simulate(flags, trace=trace, agents=8), resolve_setup(MODEL, CARD, None, flags, None, None)
    plays = sessions_of(Load(trace=trace)).plays(0, None, 1)
    run = Simulation(server=setup.start(), hardware=setup.hardware, agents=8).run(map(plays.shape, range(320)))
    ends_s = sorted(task.end_s for task in run.tasks)
    assert summary.tasks_per_hour == pytest.approx(3600 * 280 / (ends_s[299] - ends_s[19]), rel=0.03)
    assert summary.rate.margin <= 0.03 and (summary.cached_fraction < 0.5) == bool(flags)
    assert summary.tasks_per_hour == pytest.approx(3600 * summary.tasks / summary.wall_s)
    assert (summary.status, summary.unfinished) == ("finished", 0) and read_summary(summary.folder) == summary


def test_one_long_pause_neither_sets_the_rate_nor_hides_a_slower_server(tmp_path, simulate):
    usual, paused = log(tmp_path / "usual", pause_s=10), log(tmp_path / "paused", pause_s=14 * 3600)
    fast, slow = simulate(trace=paused), simulate(trace=paused, card="a100-80gb")
    assert (fast.waits_cut, fast.tasks_per_hour) == (1, simulate(trace=usual).tasks_per_hour)
    comparison = loadgen.compare(fast.folder, slow.folder, max_loss=0.1)
    assert comparison.change < -0.2 and not comparison.gate.passed
    uncut = [simulate(trace=paused, limit=4, max_wait=10**6, card=card).folder for card in (CARD, "a100-80gb")]
    comparison = loadgen.compare(*uncut, max_loss=0.1)
    assert "hides the servers' speed" in comparison.why_no_interval and not comparison.gate.passed


def test_only_recorded_waits_are_cut(tmp_path, simulate):
    trace = log(tmp_path / "log", lengths=(2,), pause_s=100)
    inspect_trace(trace, out=tmp_path / "saved.jsonl")
    delayed = simulate(trace=trace, limit=1, tool_delay=30)
    assert delayed.wall_s == pytest.approx(40, abs=2) and delayed.waits_cut == 1
    again, saved = simulate(like=delayed.folder), simulate(trace=tmp_path / "saved.jsonl")
    assert (again.wall_s, again.waits_cut) == (delayed.wall_s, 0)
    assert (saved.tasks, saved.waits_cut, saved.wall_s) == (1, 1, pytest.approx(10, abs=2))
    assert simulate(trace=trace, limit=1, max_wait=50).wall_s == pytest.approx(50, abs=2)


def test_peoples_pauses_are_real(tmp_path, simulate):
    summary = simulate(trace=log(tmp_path / "log", lengths=(2, 2), pause_s=599), users=20, think_time=100)
    assert summary.waits_cut == 0
    assert summary.tasks_per_hour == pytest.approx(20 * 3600 / (300 + 100 + 1), rel=0.03)
    assert simulate(like=summary.folder).tasks_per_hour == summary.tasks_per_hour
    with pytest.raises(InputError, match="Give --trace"):
        simulate(users=2)


def test_agents_never_sit_out_a_pause_that_an_earlier_run_kept(tmp_path, simulate):
    trace = log(tmp_path / "log", pause_s=14 * 3600)
    agents, people = simulate(trace=trace, agents=8), simulate(trace=trace, users=8)
    for again in (simulate(like=people.folder, agents=8), simulate(trace=people.folder, agents=8)):
        assert (again.waits_cut, again.tasks_per_hour) == (1, agents.tasks_per_hour)
    assert simulate(trace=trace, rate=1000).wall_s < 100
    for stored in ({"like": agents.folder}, {"trace": agents.folder}):
        with pytest.raises(InputError, match="Give the log itself"):
            simulate(**stored, users=8)


def test_recorded_arrivals_keep_their_pauses_unless_agents_are_given(tmp_path, simulate):
    steps = (StepShape((Segment("a", 500),), Segment("b", 9)), StepShape((Segment("a", 600),), Segment("c", 9), 500))
    shapes = [TaskShape(task, 0, steps, arrival_s=task, recorded_waits=True) for task in range(2)]
    (saved := tmp_path / "saved.jsonl").write_bytes(b"".join(msgspec.json.encode(line_of(s)) + b"\n" for s in shapes))
    recorded = simulate(trace=saved)
    assert recorded.wall_s == simulate(like=recorded.folder).wall_s > 500
    for agents in (simulate(trace=saved, agents=2), simulate(like=recorded.folder, agents=2)):
        assert agents.waits_cut == 2 and agents.wall_s < 15


def test_a_window_that_was_cut_off_is_not_slowed_by_the_requests_that_were_out(tmp_path, simulate):
    whole = simulate(trace=log(tmp_path / "log"), agents=16, duration=120)
    run = read_run(Path(whole.folder))
    run.steps = [step for step in run.steps if step.end_s < whole.warm_up_s + 15]
    run.info.status, run.info.window.end_s = "running", None
    assert summarize(run).tasks_per_hour == pytest.approx(whole.tasks_per_hour, rel=0.03)


def test_a_window_too_short_for_an_interval_gets_no_verdict(tmp_path, simulate):
    trace = log(tmp_path / "log")
    comparison = loadgen.compare(simulate(trace=trace).folder, simulate(trace=trace, duration=0.5).folder, max_loss=0.1)
    assert (comparison.verdict, comparison.gate.certain) == ("inconclusive", False)
    assert "longer --duration" in comparison.why_no_interval


def test_a_short_window_counts_only_the_tokens_written_in_it(simulate):
    summary = simulate(tasks="coding", agents=1, duration=0.5)
    assert summary.output_tokens_per_s <= simulate(plain=True, agents=1).decode_tokens_per_s


def test_like_takes_the_lengths_that_the_server_counted(tmp_path, simulate):
    planned = simulate(trace=log(tmp_path / "log"))
    run = read_run(Path(planned.folder))
    for step in run.steps:
        step.prompt_tokens = round(1.25 * step.prompt_tokens)
    (folder := tmp_path / "counted").mkdir()
    write_run(folder, run)
    again = simulate(like=folder)
    assert again.prompt_tokens / again.steps == pytest.approx(1.25 * planned.prompt_tokens / planned.steps, rel=0.05)
    assert again.reuse.full == 1


def test_like_keeps_peoples_follow_ups_in_their_conversations(simulate):
    people = simulate(tasks="coding", users=6, think_time=20, duration=200)
    again = simulate(like=simulate(like=people.folder, duration=200).folder, duration=200)
    assert (again.tasks_per_hour, again.prompt_tokens) == (people.tasks_per_hour, people.prompt_tokens)


def test_duration_sets_the_window_and_a_short_one_says_so(tmp_path, simulate):
    summary = simulate(trace=log(tmp_path / "log"), duration=8)
    assert summary.wall_s == pytest.approx(8) and summary.task_s is None
    assert of_kind(summary.warnings, Kind.NOT_STEADY)


def test_a_window_goes_on_from_where_it_stopped():
    setup, sessions = resolve_setup(MODEL, CARD, None, "", None, None), sessions_of(Load(tasks="support"))
    simulation = Simulation(server=setup.start(), hardware=setup.hardware, agents=8, sampled=False)
    window = simulation.window(sessions)
    short, longer = window.measure(steps=100), window.measure(steps=900)
    assert longer == simulation.window(sessions).measure(steps=900)
    assert longer.rate.margin < short.rate.margin and longer.rate.over(short.rate).verdict == "inconclusive"


@pytest.mark.parametrize("limit", [None, 2])
def test_a_short_context_costs_compactions_and_no_task(tmp_path, simulate, limit):
    trace = log(tmp_path / "log", lengths=(30, 40), growth=1280)
    whole, short = (simulate(f"--max-model-len {size}", trace=trace, limit=limit) for size in (65_536, 16_384))
    assert (whole.compactions, short.too_long) == (0, 0) and short.compactions
    assert short.tasks_per_hour < 0.9 * whole.tasks_per_hour


def test_like_and_calibrate_take_a_windowed_run(tmp_path, simulate):
    summary = simulate("--max-model-len 16384", trace=log(tmp_path / "log"), duration=60)
    assert simulate(like=summary.folder, duration=60).tasks_per_hour == summary.tasks_per_hour
    assert simulate("--max-model-len 65536", like=summary.folder).compactions == 0
    assert simulate(like=summary.folder, limit=4).tasks == 4
    info = tmp_path / "run-0/run.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"source": "measured", "calibration": None}))
    (fit,) = loadgen.calibrate([summary.folder], model=MODEL, card=CARD, out=tmp_path / "profile.yaml").runs
    assert abs(fit.error) < 0.03 and fit.tasks_per_hour == pytest.approx(summary.tasks_per_hour)


@pytest.mark.parametrize(("rate", "overloaded"), [(300_000, True), (3000, None)])
def test_a_short_burst_far_above_capacity_is_an_overload(simulate, rate, overloaded):
    assert simulate(plain=True, prompt_tokens=4000, output_tokens=20, limit=30, rate=rate).overloaded is overloaded
