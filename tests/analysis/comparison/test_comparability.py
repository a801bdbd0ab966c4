import pytest
from msgspec.structs import replace

from loadgen import compare
from loadgen.analysis.comparison.compare import compare_runs
from loadgen.core.accuracy import Calibration
from loadgen.core.errors import InputError
from loadgen.core.records import ServerInfo
from loadgen.core.run_folder import write_run
from loadgen.core.shape import StepSize, growing_task
from tests.analysis.made_up_runs import MTP, made_up_run


def one_warning(baseline, candidate, **controls):
    (warning,) = compare_runs([baseline], [candidate], **controls).warnings
    return warning


def saved(folder, run):
    folder.mkdir(parents=True)
    write_run(folder, run)
    return folder


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"lost": dict.fromkeys(range(10), "errored")}, "10 ended in errors"),
        ({"lost": dict.fromkeys(range(10), "too_long")}, "--max-model-len"),
        ({"lost": dict.fromkeys(range(192), "errored")}, "completed no task"),
        ({"lost": {191: "unfinished"}}, "partial"),
        ({"status": "interrupted"}, "partial"),
    ],
)
def test_an_unfit_run_gives_no_verdict(fault, words):
    good, bad = made_up_run(600), made_up_run(300, **fault)
    for baseline, candidate in (([good], [bad]), ([bad], [good]), ([good] * 2, [made_up_run(300), bad])):
        comparison = compare_runs(baseline, candidate, control=[good])
        assert (comparison.verdict, comparison.interval, comparison.memory_share) == ("inconclusive", None, None)
        assert words in comparison.why_no_interval
        assert comparison.why_no_interval in comparison.warnings


def test_an_empty_run_gives_no_change():
    empty = replace(made_up_run(), steps=[], tasks=[], workload=[])
    for comparison in (compare_runs([empty], [made_up_run()]), compare_runs([made_up_run()], [empty])):
        assert (comparison.change, comparison.verdict) == (None, "inconclusive")


def test_a_rare_error_or_tasks_too_long_for_both_leave_the_verdict():
    long = dict.fromkeys(range(30), "too_long")
    for ours, theirs in (({}, {5: "errored"}), (long, long)):
        comparison = compare_runs([made_up_run(600, lost=ours)], [made_up_run(300, lost=theirs)])
        assert comparison.verdict == "faster"
        assert "The candidate lost tasks" in comparison.warnings[-1]


def test_an_unfit_control_is_left_out_and_the_verdict_stands():
    comparison = compare_runs([made_up_run(600)], [made_up_run(900)], control=[made_up_run(700, status="failed")])
    assert (comparison.verdict, comparison.control, comparison.memory_share) == ("slower", None, None)
    assert "left out" in comparison.warnings[0]


@pytest.mark.parametrize(
    ("baseline", "candidate", "words"),
    [
        ({}, {"agents": 8}, "numbers of agents differ: 4 for the baseline, 8 for the candidate"),
        ({"card": "l4"}, {"card": "b200"}, "cards differ"),
        ({}, {"server": ServerInfo(model="other")}, "models differ"),
        ({}, {"source": "simulated"}, "sources differ"),
        ({"workload": "graded"}, {"workload": "scripted"}, "workloads differ"),
        ({}, {"tasks": 96}, "the number of tasks (192 and 96)"),
        ({"settings": {"tool_delay": 0}}, {"settings": {"tool_delay": 2}}, "--tool-delay"),
    ],
)
def test_other_differences_than_the_servers_settings_are_named(baseline, candidate, words):
    comparison = compare_runs([made_up_run(**baseline)], [made_up_run(**candidate)])
    assert words in comparison.warnings[0]
    assert not comparison.like_for_like


@pytest.mark.parametrize(("first", "output", "words"), [(3000, 40, "192 of 192 tasks"), (1700, 80, "output tokens")])
def test_tasks_of_other_sizes_are_noticed(first, output, words):
    sizes = [[StepSize(first + task, output), StepSize(first + 300 + task, output)] for task in range(192)]
    other = replace(made_up_run(), workload=[growing_task(task, "family", 1000, sizes[task]) for task in range(192)])
    assert words in one_warning(made_up_run(), other)


def test_runs_of_one_duration_may_do_different_numbers_of_tasks():
    timed = {"settings": {"duration": 600}}
    comparison = compare_runs([made_up_run(tasks=100, **timed)], [made_up_run(tasks=192, **timed)])
    assert (comparison.verdict, comparison.warnings) == ("faster", [])


def test_contexts_that_differ():
    runs = (made_up_run(args=["--max-model-len", tokens]) for tokens in ("16K", "8192"))
    assert "16,384 tokens for the baseline, 8,192" in one_warning(*runs)


def test_solved_counts_are_compared_task_by_task():
    def warnings(solved, launches=1, seed=0):
        baseline, candidate = made_up_run(solved=set(range(117)), seed=0), made_up_run(solved=solved, seed=seed)
        return compare_runs([baseline] * launches, [candidate] * launches).warnings

    assert "117 of 192 for the baseline, 107 of 192 for the candidate (p = 0.002)" in warnings(set(range(107)))[0]
    assert warnings(set(range(60, 167))) == []  # as few, but amid many flips both ways
    assert warnings(set(range(114)), launches=5) == []  # the same three tasks, five times over
    assert warnings(set(range(107)), seed=1) == []  # other tasks
    assert "significantly" in warnings(set(range(70)), seed=1)[0]


def test_one_graded_arm_is_compared_in_completed_tasks():
    assert "Not every run was graded" in one_warning(made_up_run(solved={1}), made_up_run())


def test_acceptance_that_is_not_real():
    assumed = {"source": "simulated", "calibration": Calibration(status="calibrated", error=0.1, acceptance="assumed")}
    assert "is assumed" in one_warning(made_up_run(**assumed), made_up_run(args=MTP, **assumed))
    assert "forced text" in one_warning(made_up_run(workload="scripted"), made_up_run(workload="scripted", args=MTP))
    assert compare_runs([made_up_run(workload="graded")], [made_up_run(workload="graded", args=MTP)]).warnings == []


def test_a_simulation_without_a_measured_error():
    run = made_up_run(source="simulated", calibration=Calibration(status="data_sheet"))
    assert "own error was not measured" in one_warning(run, run)


def test_a_runs_own_warnings_are_repeated_where_they_distort_its_rate():
    assert one_warning(made_up_run(), made_up_run(loop_lag_s=2.0)).startswith(
        "In the candidate: The client's event loop"
    )


def test_controls_that_are_not_what_they_should_be():
    baseline, candidate = made_up_run(), made_up_run(900, kv=19_727, args=MTP)
    assert "(27,190 tokens) does not match" in one_warning(baseline, candidate, control=[made_up_run(kv=27_190)])
    assert "only one of them speculates" in one_warning(baseline, candidate, control=[candidate])
    assert "(19,727 tokens) does not match" in one_warning(baseline, candidate, reverse_control=[candidate])
    reverse = compare_runs([baseline], [candidate], reverse_control=[made_up_run(480, args=MTP)])
    assert (reverse.reverse_control, reverse.warnings) == (pytest.approx(1440), [])


def test_servers_that_keep_up_with_arrivals_get_no_verdict():
    def paced(wall_s, busy):
        return made_up_run(wall_s, agents=1, busy=busy, arrival_gap_s=wall_s / 192)

    for candidate in (paced(600, 0.2), paced(300, 0.2)):
        comparison = compare_runs([paced(600, 0.8)], [candidate])
        assert (comparison.verdict, comparison.interval) == ("inconclusive", None)
        assert "offered load. The median task took 2.5 s" in comparison.why_no_interval

    behind = compare_runs([paced(600, 0.8)], [made_up_run(1200, agents=1, arrival_gap_s=600 / 192)])
    assert (behind.verdict, "may differ by more" in behind.warnings[0]) == ("slower", True)


@pytest.mark.parametrize("layout", ["run-{}", "launch-{}/agents"])
def test_a_folder_of_runs_is_launches_in_the_order_of_their_numbers(tmp_path, layout):
    for number, other in ((2, 2), (9, 3), (10, 4)):
        saved(tmp_path / "a" / layout.format(number), made_up_run(100 * other, tasks=16))
        saved(tmp_path / "b" / layout.format(other), made_up_run(95 * other, tasks=16))
        if "agents" in layout:
            saved(tmp_path / "a" / f"launch-{number}" / "plain-8", made_up_run(tasks=8, agents=8))
    comparison = compare(tmp_path / "a", str(tmp_path / "b"))
    assert (comparison.launches, comparison.verdict) == ((3, 3), "faster")


def test_folders_that_are_not_one_arm_are_refused(tmp_path):
    good = saved(tmp_path / "study" / "baseline" / "launch-1" / "agents", made_up_run(tasks=4))
    saved(tmp_path / "mixed" / "a", made_up_run(tasks=4))
    saved(tmp_path / "mixed" / "b", made_up_run(tasks=4, args=MTP))
    for name, words in (("absent", "is not a folder"), ("study", "Name one arm"), ("mixed", "server settings")):
        with pytest.raises(InputError, match=words):
            compare(good, tmp_path / name)


def test_launches_with_unlike_caches_are_noticed():
    (warning,) = compare_runs([made_up_run(), made_up_run(kv=20_000)], [made_up_run()] * 2).warnings
    assert "from 20,000 to 36,253" in warning
