import pytest
from msgspec.structs import replace

from loadgen import compare
from loadgen.analysis.comparison.compare import compare_runs
from loadgen.core.accuracy import Calibration
from loadgen.core.errors import InputError
from loadgen.core.records import ServerInfo
from loadgen.core.run_folder import write_run
from loadgen.core.shape import StepSize, growing_task
from tests.analysis.made_up_runs import MTP, made_up_run, relaunched


def one_warning(baseline, candidate, **controls):
    candidate.info.started_at = "2026-01-01T00:00:00+00:00"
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
        ({"status": "interrupted"}, "was interrupted"),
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
        ({"tasks": 40}, {"agents": 16, "tasks": 80}, "agents: 4 against 16; tasks: 40 against 80"),
        ({"workload": "graded"}, {"workload": "scripted"}, "workload: graded against scripted"),
        ({}, {"tasks": 96}, "tasks: 192 against 96"),
        ({"settings": {"tool_delay": 0}}, {"settings": {"tool_delay": 2.0}}, "--tool-delay: 0 against 2"),
        ({"settings": {"extra_body": {}}}, {"settings": {"extra_body": {"top_k": 1}}}, "--extra-body"),
    ],
)
def test_runs_of_different_work_get_a_verdict_only_where_the_loads_are_to_be_compared(baseline, candidate, words):
    runs = [made_up_run(600, **baseline)], [made_up_run(150, **candidate)]
    comparison = compare_runs(*runs)
    assert (comparison.verdict, comparison.interval, comparison.like_for_like) == ("inconclusive", None, False)
    assert words in comparison.why_no_interval and "--compare-loads" in comparison.why_no_interval
    assert comparison.candidate > comparison.baseline
    asked = compare_runs(*runs, compare_loads=True)
    assert (asked.verdict, asked.sole_difference) == ("faster", None)


def test_another_models_tokenizer_does_not_make_the_same_tasks_other_work():
    sizes = [[StepSize(2000 + task, 40), StepSize(2400 + task, 40)] for task in range(192)]
    workload = [growing_task(task, "family", 1000, sizes[task]) for task in range(192)]
    for model, seed, verdict in (("other", 0, "faster"), ("other", 1, "inconclusive"), ("m", 0, "inconclusive")):
        other = made_up_run(300, server=ServerInfo(model=model), settings={"tasks": "default", "seed": seed})
        baseline = made_up_run(settings={"tasks": "default", "seed": 0})
        assert compare_runs([baseline], [replace(other, workload=workload)]).verdict == verdict


def test_the_work_of_sub_agents_counts():
    run, other = made_up_run(), made_up_run(300)
    other.workload = [
        replace(shape, steps=(shape.steps[0], replace(shape.steps[1], subagents=(shape.steps,))))
        for shape in other.workload
    ]
    assert "prompt tokens a task" in compare_runs([run], [other]).why_no_interval


def test_copies_of_one_run_are_one_launch(tmp_path):
    for copy in "abc":
        saved(tmp_path / "baseline" / copy, made_up_run(600))
        saved(tmp_path / "candidate" / copy, made_up_run(590))
    comparison = compare(tmp_path / "baseline", tmp_path / "candidate")
    assert (comparison.launches, comparison.provisional, comparison.verdict) == ((1, 1), True, "inconclusive")
    assert "copies of one run" in comparison.warnings[0]
    assert "same run stands in both" in compare(tmp_path / "baseline/a", tmp_path / "baseline/b").warnings[0]


@pytest.mark.parametrize(("first", "output", "words"), [(3000, 40, "192 of 192 tasks"), (1700, 80, "output tokens")])
def test_tasks_of_other_sizes_are_noticed(first, output, words):
    sizes = [[StepSize(first + task, output), StepSize(first + 300 + task, output)] for task in range(192)]
    other = replace(made_up_run(), workload=[growing_task(task, "family", 1000, sizes[task]) for task in range(192)])
    assert words in one_warning(made_up_run(), other)


def test_runs_of_one_duration_may_do_different_numbers_of_tasks():
    timed = {"settings": {"duration": 600}}
    comparison = compare_runs([made_up_run(tasks=100, **timed)], [made_up_run(tasks=192, **timed)])
    assert (comparison.verdict, comparison.warnings) == ("faster", [])


def test_solved_counts_are_compared_task_by_task():
    def warnings(solved, launches=1, seed=0):
        baseline, candidate = made_up_run(solved=set(range(117)), seed=0), made_up_run(601, solved=solved, seed=seed)
        return compare_runs(relaunched(baseline, launches), relaunched(candidate, launches)).warnings

    assert (
        "117 of 192 tasks and the candidate 107 of 192, a larger gap than luck explains (p = 0.002)"
        in warnings(set(range(107)))[0]
    )
    assert warnings(set(range(60, 167))) == []  # as few, but amid many flips both ways
    assert warnings(set(range(114)), launches=5) == []  # the same three tasks, five times over
    assert warnings(set(range(107)), seed=1) == []  # other tasks
    assert "than luck explains" in warnings(set(range(70)), seed=1)[0]


def test_one_graded_arm_is_compared_in_completed_tasks():
    assert "Not every run was graded" in one_warning(made_up_run(solved={1}), made_up_run())


def test_acceptance_that_is_not_real():
    assumed = {
        "source": "simulated",
        "calibration": Calibration(status="calibrated", rate_factors=(0.9, 1.1), acceptance="assumed"),
    }
    assert "is assumed" in one_warning(made_up_run(**assumed), made_up_run(args=MTP, **assumed))
    assert "forced text" in one_warning(made_up_run(workload="scripted"), made_up_run(workload="scripted", args=MTP))
    assert (
        compare_runs([made_up_run(workload="graded")], [made_up_run(500, workload="graded", args=MTP)]).warnings == []
    )


def test_other_traffic_leaves_no_verdict():
    ours = sum(step.prompt_tokens for step in made_up_run().steps)
    shared = made_up_run(900, counters={"vllm:prompt_tokens_total": 1.5 * ours})
    comparison = compare_runs([made_up_run()], [shared])
    assert comparison.interval is None and "other traffic" in comparison.why_no_interval


@pytest.mark.parametrize(
    ("control", "words"),
    [
        ({"kv": 27_190}, "(27,190 tokens) does not match"),
        ({"kv": None}, "is unknown"),
        ({"kv": 19_521, "args": MTP}, "also differ in --speculative-config"),
        ({"kv": 19_521, "args": ["--enforce-eager"]}, "also differ in --enforce-eager"),
        ({"kv": 19_521, "args": ["--max-num-seqs", "2"]}, "also differ in --max-num-seqs"),
        ({"kv": 19_521, "args": ["--max-model-len", "8192"]}, "same --max-model-len"),
        ({"kv": 19_521, "agents": 8}, "also differ in agents"),
    ],
)
def test_a_control_that_is_not_what_it_should_be_gives_no_attribution(control, words):
    runs = [made_up_run()], [made_up_run(1200, kv=19_727, args=MTP)]
    comparison = compare_runs(*runs, control=[made_up_run(800, **control)])
    assert (comparison.verdict, comparison.control, comparison.memory_share) == ("slower", None, None)
    assert words in comparison.warnings[0]
    right = made_up_run(800, kv=19_521, args=["--num-gpu-blocks-override", "56", "--max-num-seqs", "56"])
    assert compare_runs(*runs, control=[right]).memory_share == pytest.approx(0.5)


def test_a_reverse_control_needs_the_baselines_size():
    baseline, candidate = made_up_run(), made_up_run(900, kv=19_727, args=MTP)
    assert compare_runs([baseline], [candidate], reverse_control=[candidate]).reverse_control is None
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
    for name, words in (
        ("absent", "is not a folder"),
        ("study", "Name one arm"),
        ("mixed", "differ in --speculative-config"),
    ):
        with pytest.raises(InputError, match=words):
            compare(good, tmp_path / name)


def test_launches_with_unlike_caches_are_noticed():
    (warning,) = compare_runs(
        [made_up_run(), made_up_run(601, kv=20_000)], [made_up_run(602), made_up_run(603)]
    ).warnings
    assert "from 20,000 to 36,253" in warning
