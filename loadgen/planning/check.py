"""The scenario that checks a card's advice on real hardware, within half an hour."""

import re
import shlex
from dataclasses import asdict, replace
from math import ceil, floor
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import yaml

from loadgen.core.files import write_atomically
from loadgen.core.run_folder import line_of
from loadgen.core.secrets import mask_arguments
from loadgen.core.vllm.flags import Flags
from loadgen.live.launcher import START_AND_STOP_S
from loadgen.planning.answer import Answer
from loadgen.planning.capacity import Trial
from loadgen.planning.question import Card, Traffic
from loadgen.planning.serve_command import agent_flags, checkpoint
from loadgen.sim.simulate import simulate_setup
from loadgen.sim.sizing.cards import find_card
from loadgen.workload.load import Load
from loadgen.workload.long_shapes import LONG_SHAPES
from loadgen.workload.sessions import Sessions
from loadgen.workload.suite.workload import SuiteWorkload

MOST_MINUTES = 30
LEAST_WINDOW_S, USUAL_WINDOW_S = 30, 120
ENOUGH_STEPS = 1000  # in a window, whose luck is then small beside a real server's own
STEPS_AN_AGENT = 20
TASKS_AN_AGENT = 25  # where they play from their start, so that the tail weighs little
MOST_TASKS = 2000  # of a log, in the check's copy
MOST_SEEDS = 24
SEEDS_MAY_COST = 5000  # steps, over all the samples that are tried
TYPICAL = 0.025
_THE_STUDYS_OWN = ("host", "port")


def write_check(folder: Path, answer: Answer) -> None:
    """Your flags, the advised line and the line with the smaller gains, each under its own best load."""
    question, advice, (advised, best, _) = answer.question, answer.advice, answer.found
    lines = {"defaults": answer.start, "advised": advised, "runner-up": best}
    arms = {name: trial for name, trial in lines.items() if name == next(n for n in lines if lines[n] is trial)}
    path, checked = _path(folder, answer), "advised" if "advised" in arms else "defaults"
    load = live_load(question.traffic, question.sessions, path.with_suffix(".jsonl"))
    load, is_long_enough = _timed(arms, advised, load)
    server, expected, before = advised.candidate.server, _rate_each(advised), _rate_each(answer.start)
    if not is_long_enough:
        load, rates = _typical([advised, answer.start][: 1 + (checked == "advised")], load)
        expected, before = rates[0], rates[-1]
    slowest, fastest = advised.calibration.rate_factors or (1, 1)
    prediction = {
        "arm": checked,
        "tasks_per_hour": round(expected, 2),
        "tasks_per_hour_range": [round(slowest * expected, 2), round(fastest * expected, 2)],
        "change": round(expected / before - 1, 3) if checked == "advised" and before else None,
        "limits": {name: limit for name, limit in question.goals.limits.items() if advised.within} or None,
    }
    simulation = {"model": _absolute(server.model.name), "seeds": 1}
    scenario = {
        "description": f"Checks the plan for {server.model.name} on {answer.card.name}.",
        "model": _absolute(checkpoint(server) or server.model.name),
        "card": _card(answer.card),
        "vllm_version": server.release.asked_for,
        "workload": _workload(_under(load, advised)),
        "arms": {name: _arm(name, trial, advised) for name, trial in arms.items()},
        "prediction": _without_none(prediction),
        "controls": False,
        "plain_benchmark": False,
        "simulation": simulation
        | ({"profile": _absolute(answer.card.given)} if answer.card.setup.hardware.profile else {}),
    }
    text = yaml.safe_dump(_without_none(scenario), sort_keys=False, allow_unicode=True, width=10_000)
    write_atomically(path, text.encode())
    advice.scenario = str(path)
    advice.check_minutes = ceil((_overhead_s(arms, load) + len(arms) * (load.duration or 0)) / 60)


def live_load(traffic: Traffic, sessions: Sessions, path: Path) -> Load:
    """The traffic for a real server. A recorded one goes to `path`, as token counts."""
    load = replace(traffic.load, limit=None, rate=None, agents=None, users=None)
    think_s = sessions.think_s if sessions.people else None
    if not traffic.is_recorded and (think_s is None or load.tasks in LONG_SHAPES):
        return replace(load, think_time=think_s)
    shapes = sessions.shapes
    kept = sorted(Random(0).sample(range(len(shapes)), min(len(shapes), MOST_TASKS)))
    write_atomically(path, b"".join(msgspec.json.encode(line_of(shapes[place])) + b"\n" for place in kept))
    return Load(trace=path, trace_format="sessions", seed=load.seed, think_time=think_s)


def _timed(arms: dict[str, Trial], checked: Trial, load: Load) -> tuple[Load, bool]:
    """With as long a window as is of use and as fits, and whether that is long enough to show the plan's rates."""
    steps = max(ENOUGH_STEPS, STEPS_AN_AGENT * _load_each(checked))
    enough_s = max(steps / _steps_a_second(checked), 0 if _has_a_window(load) else TASKS_AN_AGENT * _task_s(checked))
    while (
        room_s := (60 * MOST_MINUTES - _overhead_s(arms, load)) / len(arms)
    ) < LEAST_WINDOW_S and "runner-up" in arms:
        del arms["runner-up"]
    window_s = max(LEAST_WINDOW_S, min(room_s, max(enough_s, USUAL_WINDOW_S)))
    return replace(load, duration=10 * floor(window_s / 10)), enough_s <= window_s


def _typical(trials: list[Trial], load: Load) -> tuple[Load, list[float]]:
    """A short window holds little of a long workload, so it takes the sample whose rates are nearest the plan's."""
    rates: dict[int, list[float]] = {}
    steps = (load.duration or 0) * sum(map(_steps_a_second, trials))

    def miss(seed: int) -> float:
        """The advised line's counts twice."""
        ours, *others = (abs(rate / _rate_each(trial) - 1) for rate, trial in zip(rates[seed], trials, strict=True))
        return max(ours, sum(others) / 2)

    for seed in range(load.seed, load.seed + min(MOST_SEEDS, ceil(SEEDS_MAY_COST / steps))):
        sample = replace(load, seed=seed)
        suite = None if _has_a_window(load) or load.plain else SuiteWorkload(sample)
        rates[seed] = [_rehearsed_rate(trial, sample, suite) for trial in trials]
        if miss(seed) < TYPICAL:
            break
    return replace(load, seed=(best := min(rates, key=miss))), rates[best]


def _rehearsed_rate(trial: Trial, load: Load, suite: SuiteWorkload | None) -> float:
    """As `study --simulate` finds it."""
    candidate = trial.candidate
    setup = replace(candidate.setup, flags=candidate.server.flags)
    with TemporaryDirectory() as folder:
        summary = simulate_setup(setup, _under(load, trial), candidate.draft_rates, seeds=1, out=folder, suite=suite)
    return summary.rate.value


def _overhead_s(arms: dict[str, Trial], load: Load) -> float:
    """Starts, warm-ups, and the requests or tasks that are under way when the time is up."""
    total_s = 0.0
    for trial in arms.values():
        summary = trial.summary
        tail_s = (summary.step_s.p99 if summary.step_s else 0) if _has_a_window(load) else 2 * _task_s(trial)
        total_s += START_AND_STOP_S + (summary.warm_up_s or 0) + tail_s
    return total_s


def _has_a_window(load: Load) -> bool:
    """The suite's tasks play from their start to their end."""
    return bool(load.trace) or load.tasks in LONG_SHAPES


def _rate_each(trial: Trial) -> float:
    return trial.rate / trial.candidate.deployment.replicas


def _task_s(trial: Trial) -> float:
    return 3600 * trial.load / trial.rate


def _steps_a_second(trial: Trial) -> float:
    return trial.summary.steps / (trial.summary.wall_s or 1) / trial.candidate.deployment.replicas


def _load_each(trial: Trial) -> int:
    return ceil(trial.load / trial.candidate.deployment.replicas)


def _under(load: Load, trial: Trial) -> Load:
    return replace(load, agents=_load_each(trial))


def _arm(name: str, trial: Trial, advised: Trial) -> dict[str, Any]:
    flags = agent_flags(trial.candidate.server).without(*_THE_STUDYS_OWN)
    each = (Flags({name: value}).arguments() for name, value in flags.values.items())
    lines = [shlex.join(words) for words in each if mask_arguments(words) == words]
    variables = [shlex.join(f"{name}={value}" for name, value in flags.environment.items())]
    labels = {
        "defaults": "your flags alone",
        "advised": "the advised line",
        "runner-up": "the line with the smaller gains",
    }
    rates = trial.candidate.draft_rates
    arm = {
        "label": labels[name],
        "flags": [*filter(None, variables), *lines],
        "agents": _load_each(trial) if trial.load != advised.load else None,
        "simulation": {"acceptance": list(rates.rates)} if rates else None,
    }
    return _without_none(arm)


def _workload(load: Load) -> dict[str, Any]:
    defaults = asdict(Load())
    keys = {key: value for key, value in asdict(load).items() if value != defaults[key]}
    for key in keys.keys() & {"tasks", "tokenizer"}:
        keys[key] = ",".join(_absolute(name.strip()) for name in str(keys[key]).split(","))
    return keys | ({"trace": load.trace.name} if load.trace else {})


def _card(card: Card) -> str | None:
    hardware = card.setup.hardware
    if find_card(hardware.card.name) == hardware.card:
        return hardware.card.name
    return None if hardware.profile else _absolute(card.given)


def _absolute(name: str) -> str:
    """A scenario's paths count from its own folder. Presets and Hugging Face ids stay as they are."""
    path = Path(name).expanduser()
    holds_a_model = (path / "config.json").exists() or (path / "tokenizer.json").exists()
    return str(path.absolute()) if path.exists() and ("/" in name or path.suffix or holds_a_model) else name


def _path(folder: Path, answer: Answer) -> Path:
    """Numbered where several of the plan's cards are of one kind."""
    cards = answer.question.cards
    stems = ["check-" + re.sub(r"[^\w-]+", "-", card.setup.hardware.card.name)[:60] for card in cards]
    stem = stems[place := cards.index(answer.card)]
    number = stems[: place + 1].count(stem)
    return folder / f"{stem}{f'-{number}' * (number > 1)}.yaml"


def _without_none(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}
