"""The scenario that checks a plan on the card."""

import shlex
from pathlib import Path

import pytest
import yaml

from loadgen import Goals, run_study
from loadgen.report.conclusion import plan_check_lines
from tests.places import ROOT

DRAFTS = {"agents": [2], "speculation": ["none", "mtp-3"], "acceptance": (1, 1, 1)}


@pytest.fixture(scope="module")
def advice(small_plan, write_trace):
    flags = ["--served-model-name", "it's mine", "--api-key", "k", "--port", "9"]
    profiles = [ROOT / "scenarios/rtx4090/profile.json"]
    load = {"trace": write_trace(new_tokens=lambda task: 200 + 37 * task, output_tokens=300)}
    return small_plan(flags=flags, cards=[], profiles=profiles, load=load, sweep=DRAFTS | {"agents": [1]}).advice[0]


def test_simulated_it_gives_the_plans_rate_and_ends_by_saying_that_the_plan_held(advice, tmp_path):
    study = run_study(advice.scenario, simulate=True, out=tmp_path)
    assert list(study.arms) == ["defaults", "advised"]
    assert study.arms["advised"].tasks_per_hour == pytest.approx(advice.capacity_per_hour, rel=0.05)
    assert study.plan_check.change == pytest.approx(advice.change, abs=0.1)
    assert next(plan_check_lines(study)).text.startswith("The plan held in simulation: the advised line finished")


def test_a_plan_whose_drafts_do_not_pass_does_not_hold(advice, tmp_path):
    scenario = yaml.safe_load(Path(advice.scenario).read_text())
    scenario["arms"]["advised"]["simulation"]["acceptance"] = [0.1, 0, 0]
    scenario["prediction"]["limits"] = {"tpot_s": 0.001}
    (path := Path(advice.scenario).with_name("worse.yaml")).write_text(yaml.safe_dump(scenario, sort_keys=False))
    study = run_study(path, simulate=True, out=tmp_path)
    check, said = study.plan_check, next(plan_check_lines(study)).text
    assert (check.held, check.gain_held, check.rate_held, list(check.missed_limits)) == (
        False,
        False,
        False,
        ["tpot_s"],
    )
    assert said.startswith("The plan did not hold") and "more than ten points short" in said


def test_its_advised_arm_is_the_advised_line_without_keys_and_ports(advice):
    flags = shlex.split(" ".join(yaml.safe_load(Path(advice.scenario).read_text())["arms"]["advised"]["flags"]))
    assert flags == [word for word in advice.flags if word not in ("--api-key", "***", "--port", "9")]


@pytest.mark.parametrize(
    "question",
    [
        {"load": {"tasks": "coding", "context": 20_000}, "cards": ["l4"], "sweep": {"agents": [2]}},
        {"load": {"tasks": "default"}, "cards": ["l4"], "sweep": {"agents": [2]}},
        {"load": {"tasks": "support"}, "goals": Goals(users=4, think_time=20), "sweep": {"agents": []}},
    ],
)
def test_it_takes_half_an_hour_at_most_however_slow_the_tasks(small_plan, tmp_path, question):
    question = question | {"sweep": question["sweep"] | {"speculation": ["none"]}}
    (advice,) = small_plan("qwen3-8b", **question).advice
    (run,) = run_study(advice.scenario, simulate=True, out=tmp_path).arms.values()
    assert 3 + (run.wall_s + (run.warm_up_s or 0)) / 60 <= advice.check_minutes <= 30
    assert run.tasks_per_hour == pytest.approx(advice.capacity_per_hour, rel=0.05)
