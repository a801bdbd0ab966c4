"""--require, from the rule to the exit status."""

import shutil

import pytest
from msgspec.structs import replace

import loadgen
from loadgen.analysis.requirements import COUNTED_KINDS, judge, read_rules
from loadgen.analysis.run.summary import Percentiles
from loadgen.core.errors import InputError
from loadgen.live.http import failure
from loadgen.report.run_text import requirement_lines
from tests.report.studies import MTP, PLAIN, recorded_study

SERVER = {"model": "qwen3.5-27b-int4", "card": "h100-sxm"}


@pytest.fixture(scope="module")
def summary():
    changes = {"cached_fraction": 0.7, "preemptions": 0, "acceptance_by_position": [0.8, 0.6], "overloaded": False}
    times = Percentiles(0.1, 0.3, 0.5)
    return replace(loadgen.read_summary(PLAIN), **changes, later_ttft_s=times, errors={"timeout": 2}, joules=None)


def judged(rule, *sides):
    return judge(read_rules(rule)[0], *sides)


@pytest.mark.parametrize(
    ("rule", "value", "passed"),
    [
        ("cached_fraction>=0.7", 0.7, True),
        ("cached_fraction>0.7", 0.7, False),
        (" cached_fraction == 70% ", 0.7, True),
        ("later_ttft_s.p95<.3", 0.3, False),
        ("later_ttft_s.p50<=1e-1", 0.1, True),
        ("preemptions!=0", 0, False),
        ("overloaded==false", False, True),
        ("acceptance_by_position.1>=0.5", 0.6, True),
        ("acceptance_by_position.2>=0", None, False),
        ("errors.timeout==0", 2, False),
        ("errors.connection==0", 0, True),
        ("endings.step_limit==0", None, False),  # nothing was graded
        ("joules!=1", None, False),
        ("wait_s.p95<=1", None, False),
    ],
)
def test_a_rule_on_one_run(summary, rule, value, passed):
    found = judged(rule, [summary])
    assert (found.rule, found.value, found.passed) == (rule, value, passed)


@pytest.mark.parametrize(
    ("before", "after", "value", "passed"),
    [(0.3, 0.33, 1.1, True), (0.3, 0.36, 1.2, False), (0, 0, 1, True), (0, 1, None, False), (None, 1, None, False)],
)
def test_a_rule_against_the_baseline(summary, before, after, value, passed):
    found = judged("joules<=1.1x", [replace(summary, joules=after)], [replace(summary, joules=before)])
    assert (found.value, found.passed, found.figure, found.baseline) == (value, passed, after, before)


def test_every_launch_counts_and_a_partial_one_does_not_pass(summary):
    assert judged("errored==0", [summary, summary, replace(summary, errored=3)]).value == 1
    assert not judged("joules>=0", [replace(summary, joules=1), summary]).passed
    assert judged("errored==0", [replace(summary, partial=True)]).reason == "The run is partial."


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("cached_fracton>=0.7", "Did you mean cached_fraction"),
        ("later_ttft_s<=1", "later_ttft_s.p50 or later_ttft_s.p95 or later_ttft_s.p99"),
        ("later_ttft_s.p90<=1", "later_ttft_s.p99"),
        ("errors.timeuot==0", "Did you mean errors.timeout"),
        ("model==1", "no figure named model"),
        ("cached_fraction", "Put it in quotes"),
        ("ttft_s.p95<=200ms", "without a unit"),
        ("cached_fraction=>0.7", "one of <= >="),
        ("cached_fraction>=0,7", "a number"),
        ("cached_fraction!=nan", "a number"),
    ],
)
def test_a_slip_is_refused_with_its_cure(rule, message):
    with pytest.raises(InputError, match=message):
        read_rules(rule)


def test_each_kind_of_error_can_be_named():
    kinds = {value for name, value in vars(failure).items() if name.isupper() and isinstance(value, str)}
    assert kinds - set(COUNTED_KINDS["errors"].split()) == {failure.TOO_LONG}


def test_a_near_miss_is_not_printed_as_the_limit(summary):
    found = judged("cached_fraction>=0.7", [replace(summary, cached_fraction=0.69996)])
    [line] = requirement_lines([found], "measured", {})
    assert line.text == "Failed --require 'cached_fraction>=0.7': it is 0.69996."


def test_report_exits_by_the_rules_and_shows_them_in_every_form(command, tmp_path):
    assert command("report", PLAIN, "--require", "errored==0").status == 0
    files = ("--markdown", tmp_path / "a.md", "--html", tmp_path / "a.html")
    ended = command("report", PLAIN, "--require", "errored==0", "--require", "tasks_per_hour>1e6", "--json", *files)
    found = [(each["rule"], each["value"], each["passed"]) for each in ended.json["requirements"]]
    rate = loadgen.read_summary(PLAIN).tasks_per_hour
    assert (ended.status, found) == (1, [("errored==0", 0, True), ("tasks_per_hour>1e6", rate, False)])
    for text in (ended.err, (tmp_path / "a.md").read_text(), (tmp_path / "a.html").read_text()):
        assert "Failed --require" in text


@pytest.mark.parametrize(
    ("rule", "message"), [("tasks>=1x", "a single run has none"), ("taks>=1", "Did you mean tasks")]
)
def test_run_refuses_a_bad_rule_before_it_asks_the_server(command, server, tmp_path, rule, message):
    ended = command("run", "--url", server.url, "--require", rule, "--out", tmp_path / "run")
    assert (ended.status, message in ended.err, server.requests) == (2, True, [])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("rule", "status"), [("tasks==2", 0), ("tasks>2", 1), ("joules_per_task<=1e9", 1)])
def test_run_exits_by_its_rules(command, server, rule, status):
    ended = command("run", "--url", server.url, "--no-warm-up", "--plain", "--limit", 2, "--require", rule, "--json")
    assert (ended.status, [each["passed"] for each in ended.json["requirements"]]) == (status, [not status])


def test_compare_judges_the_candidate(command):
    ratio = loadgen.read_summary(MTP).tasks_per_hour / loadgen.read_summary(PLAIN).tasks_per_hour
    [found] = loadgen.compare(PLAIN, MTP, require="tasks_per_hour>=0.9x").requirements
    assert (found.value, found.passed) == (pytest.approx(ratio), False)
    ended = command("compare", PLAIN, MTP, "--require", "tasks_per_hour>=0.9x")
    assert (ended.status, f"has {ratio:.3g}x" in ended.out.splitlines()[-1]) == (1, True)
    assert command("compare", MTP, PLAIN, "--require", "tasks_per_hour>=0.9x").status == 0


def test_a_ratio_of_other_work_does_not_pass_unless_that_is_asked(tmp_path):
    for agents in (1, 2):
        loadgen.simulate(load=loadgen.Load(agents=agents, limit=6), out=tmp_path / str(agents), **SERVER)
    rules = ["errored==0", "task_s.p50<=100x"]
    absolute, relative = loadgen.compare(tmp_path / "1", tmp_path / "2", require=rules).requirements
    assert (absolute.passed, relative.passed, "different work" in relative.reason) == (True, False, True)
    assert loadgen.compare(tmp_path / "1", tmp_path / "2", require=rules, compare_loads=True).requirements[1].passed


def test_a_stored_study_is_judged_on_its_candidates_and_not_its_controls(tmp_path):
    recorded_study(tmp_path)
    shutil.rmtree(tmp_path / "mtp")
    study = loadgen.write_report(tmp_path, require=["errored==0", "tasks_per_hour>=1x"])
    assert [(each.arm, each.passed) for each in study.requirements] == [("mtp", True), ("mtp", False)]
    assert study.failed


def test_a_study_stores_its_requirements_and_can_be_judged_again(command, tmp_path):
    head = "model: qwen3.5-27b-int4\ncard: h100-sxm\nworkload: {agents: 2, limit: 6}\narms:\n  base:\n"
    (scenario := tmp_path / "s.yaml").write_text(head)
    study = ("study", scenario, "--simulate", "--out", tmp_path / "out", "--require")
    assert command(*study, "tasks>=1x").status == 2
    assert not (tmp_path / "out").exists()
    assert command(*study, "tasks>=7").status == 1

    scenario.write_text(head + "  cold: --no-enable-prefix-caching\n")
    assert command(*study, "cached_tokens>=0.9x").status == 1
    [found] = loadgen.read_study(tmp_path / "out").requirements
    assert (found.arm, found.value, found.passed) == ("cold", 0, False)
    assert "Failed --require" in (tmp_path / "out/report.md").read_text()
    assert command(*study, "tasks>=1x").status == 0
