import gc
import inspect
import random
import shutil
import socket
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock, call
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from loadgen.analysis.run.summarize import read_summary
from loadgen.core.errors import InputError
from loadgen.core.observer import Observer
from loadgen.core.records import TOO_LONG, Run, RunInfo, Sample, ServerInfo, StepRecord, TaskRecord
from loadgen.core.run_folder import write_run
from loadgen.live.telemetry import exporter as exporting
from loadgen.live.telemetry.exporter import Exporter


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def page(port):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics", timeout=20) as response:
        return response.read().decode()


def figures(exporter, arm="a"):
    """By name and, where there is one, the third label's value."""
    return {
        " ".join([name.removeprefix("loadgen_"), *(v for k, v in labels.items() if k not in ("arm", "source"))]): value
        for family in exporter.collect()
        for name, labels, value, *_ in family.samples
        if labels["arm"] == arm
    }


def run_info(block_size=16, **more):
    return RunInfo(**{"source": "measured", "agents": 2, "server": ServerInfo(block_size=block_size)} | more)


def step(task=0, number=0, **more):
    sizes = {"prompt_tokens": 100, "output_tokens": 10, "cached_tokens": 0}
    return StepRecord(task=task, step=number, **{"start_s": number, "latency_s": 0.5, "ttft_s": 0.1} | sizes | more)


def random_run(seed):
    """Tasks of every outcome, with rewritten contexts. Some have no record of their end, as after Ctrl-C."""
    rng = random.Random(seed)
    run = Run(info=run_info(joules=rng.uniform(500, 900), workload="graded"))
    for task in range(40):
        start_s = time_s = rng.uniform(0, 50)
        prompt = 0
        for number in range(rng.randint(1, 6)):
            cached = rng.choice([0, prompt // 16 * 16, max(0, prompt // 16 - 1) * 16, prompt // 48 * 16])
            prompt += rng.randint(5, 90)
            shared = rng.choice([None, None, prompt // 3])
            sizes = {"prompt_tokens": prompt, "cached_tokens": cached, "shared_tokens": shared}
            run.steps.append(step(task, number, start_s=time_s, latency_s=rng.uniform(0.2, 3), **sizes))
            time_s = run.steps[-1].end_s
        outcome = rng.choice(["completed", "completed", "errored", "too_long", "unfinished"])
        if kind := {"errored": rng.choice(["timeout", "http_5xx"]), "too_long": TOO_LONG}.get(outcome):
            run.steps.append(
                StepRecord(task=task, step=number + 1, start_s=time_s, latency_s=1, error="no", error_kind=kind)
            )
        if outcome == "completed" or rng.random() < 0.7:
            solved = rng.random() < 0.6 if outcome == "completed" else None
            run.tasks.append(TaskRecord(task=task, arrival_s=start_s, end_s=time_s, outcome=outcome, solved=solved))
    run.samples = [Sample(time_s=second, joules=10.0 * second) for second in range(50)]
    return run


def play(observer, run):
    observer.describe(run.info)
    for record in [*sorted(run.steps, key=lambda step: step.end_s), *run.samples, *run.tasks]:
        observer.add(record)
    observer.end(run.info)


@pytest.mark.parametrize("seed", range(5))
def test_totals_are_the_summarys(seed, port, tmp_path):
    run, exporter = random_run(seed), Exporter(port)
    play(exporter.observer("a", Observer()), run)
    write_run(tmp_path, run)
    summary, found = read_summary(tmp_path), figures(exporter)

    expected = {
        "tasks_total completed": summary.tasks,
        **{f"tasks_total {name}": getattr(summary, name) for name in ("errored", "too_long", "unfinished")},
        **{f"step_errors_total {kind}": count for kind, count in summary.errors.items()},
        **{f"{name}_tokens_total": getattr(summary, f"{name}_tokens") for name in ("prompt", "cached", "output")},
        "tasks_solved_total": summary.solved,
        "steps_total": summary.steps,
        "step_duration_seconds_count": summary.steps,
        "time_to_first_token_seconds_count": summary.steps,
        "task_duration_seconds_count": summary.tasks,
        "energy_joules_total": summary.joules,
        "wall_seconds_total": summary.wall_s,
        "active_agents": 0,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    reuse = {name: found[f"step_reuse_total {name}"] for name in summary.reuse.__struct_fields__}
    assert {name: count / sum(reuse.values()) for name, count in reuse.items()} == {
        name: pytest.approx(getattr(summary.reuse, name)) for name in reuse
    }


def test_launches_of_an_arm_add_up_and_arms_stay_apart(port):
    exporter = Exporter(port)
    for arm in ("a", "b", "a"):
        play(exporter.observer(arm, Observer()), random_run(0))
    assert figures(exporter, "a") == pytest.approx({name: 2 * value for name, value in figures(exporter, "b").items()})


def test_what_is_unknown_is_absent(port):
    def names(steps, **info):
        exporter = Exporter(port)
        done = TaskRecord(task=0, arrival_s=0, end_s=2, outcome="completed")
        play(exporter.observer("a", Observer()), Run(info=run_info(**info), steps=steps, tasks=[done]))
        return {name.split()[0] for name in figures(exporter)}

    steps = [step(0, 0), step(0, 1)]
    known = names(steps, joules=5)
    assert "tasks_solved_total" not in known
    assert known - names(steps) == {"energy_joules_total"}
    assert known - names(steps, joules=5, block_size=None) == {"step_reuse_total"}
    with_a_hole = [*steps, step(0, 2, cached_tokens=None), step(0, 3)]
    assert known - names(with_a_hole, joules=5) == {"step_reuse_total", "cached_tokens_total"}


@pytest.mark.parametrize("final", [250.0, None])
def test_energy_never_goes_down_and_is_withdrawn_if_the_meter_proves_wrong(final, port):
    exporter = Exporter(port)
    observer = exporter.observer("a", Observer())
    observer.describe(run_info())
    seen = []
    for joules in (100.0, None, 200.0, 300.0):
        observer.add(Sample(time_s=0, joules=joules))
        seen.append(figures(exporter).get("energy_joules_total"))
    observer.end(run_info(joules=final))
    assert [*seen, figures(exporter).get("energy_joules_total")] == [None, None, 100, 200, final]


def test_an_agent_is_active_from_taking_a_task_to_its_end(port):
    exporter = Exporter(port)
    observer = exporter.observer("a", Observer())
    observer.describe(run_info())
    observer.take(0)
    observer.take(1)
    assert figures(exporter)["active_agents"] == 2
    observer.add(step(1))
    observer.add(TaskRecord(task=1, arrival_s=0, end_s=1, outcome="completed"))
    assert figures(exporter)["active_agents"] == 1
    observer.end(run_info())
    assert figures(exporter)["active_agents"] == 0


def test_memory_stays_flat(port):
    observer = Exporter(port).observer("a", Observer())
    observer.describe(run_info())

    def held_after(tasks):
        for task in tasks:
            observer.take(task)
            observer.add(step(task))
            observer.add(TaskRecord(task=task, arrival_s=0, end_s=1, outcome="completed", solved=True))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = held_after(range(100))
        assert held_after(range(100, 2100)) - before < 20_000
    finally:
        tracemalloc.stop()


def test_the_inner_observer_hears_everything(port):
    inner = Mock(Observer)
    observer = Exporter(port).observer("a", inner)
    for name, method in inspect.getmembers(Observer, inspect.isfunction):
        parameters = list(inspect.signature(method).parameters)[1:]
        arguments = [{"info": run_info(), "record": step()}.get(parameter, 1) for parameter in parameters]
        getattr(observer, name)(*arguments)
        assert getattr(inner, name).mock_calls == [call(*arguments)], name


def test_without_a_port_nothing_is_in_the_way():
    inner = Observer()
    with Exporter(None) as exporter:
        assert exporter.observer("a", inner) is inner


def test_an_arms_name_stays_text(port):
    with Exporter(port) as exporter:
        play(exporter.observer('MTP "1"\\\n} é\udcff', Observer()), Run(info=run_info(source="simulated")))
        samples = [sample for family in text_string_to_metric_families(page(port)) for sample in family.samples]
    assert {(s.labels["arm"], s.labels["source"]) for s in samples} == {('MTP "1"\\\n} é?', "simulated")}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool: apt-get install prometheus")
def test_names_follow_prometheus_conventions(port):
    with Exporter(port) as exporter:
        play(exporter.observer("a", Observer()), random_run(0))
        text = page(port)
    assert text.count("# TYPE") == 14
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_it_stays_until_the_last_values_are_scraped(port, monkeypatch):
    monkeypatch.setattr(exporting, "LAST_SCRAPE_WAIT_S", 600)
    exporter = Exporter(port).__enter__()
    page(port)
    play(exporter.observer("a", Observer()), random_run(0))
    with ThreadPoolExecutor(1) as pool:
        leaving = pool.submit(exporter.__exit__, None, None, None)
        with pytest.raises(TimeoutError):
            leaving.result(0.7)
        assert "loadgen_energy_joules_total" in page(port)
        leaving.result(20)
    with Exporter(port):
        assert "loadgen" not in page(port)


def test_it_gives_up_on_the_last_scrape_and_does_not_wait_after_ctrl_c(port, monkeypatch, capsys):
    monkeypatch.setattr(exporting, "LAST_SCRAPE_WAIT_S", 0.01)
    with Exporter(port) as exporter:
        play(exporter.observer("a", Observer()), random_run(0))
    assert f"Nothing scraped port {port}" in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt), Exporter(port) as exporter:
        play(exporter.observer("a", Observer()), random_run(0))
        raise KeyboardInterrupt
    assert not capsys.readouterr().err


@pytest.mark.parametrize("host", [None, ""])
def test_a_busy_port_is_refused_and_loopback_is_the_default(host):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(InputError, match=rf"127\.0\.0\.1, port {port}: .*in use.*--metrics-port"):
            Exporter(port, host).__enter__()


@pytest.mark.parametrize(
    ("port", "host", "message"),
    [(0, None, "from 1 to"), (70_000, None, "from 1 to"), (None, "::1", "needs"), (9464, "a..b", "Not a host name")],
)
def test_bad_flags_are_refused(port, host, message):
    with pytest.raises(InputError, match=message):
        Exporter(port, host).__enter__()
