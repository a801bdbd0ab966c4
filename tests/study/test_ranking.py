import pytest

from loadgen.analysis.comparison.compare import compare_runs
from loadgen.analysis.run.summarize import summarize
from loadgen.report.conclusion import conclusion
from loadgen.study.results import ArmReport, Study, ranked
from tests.analysis.made_up_runs import MTP, made_up_run


def study_of(status="finished", answers=(), missing=(), **candidates):
    """The baseline takes 600 s, and one launch of each leaves about 2% open."""
    runs = {"plain": made_up_run(600), **candidates}
    details = {"plain": ArmReport(role="baseline", label="plain")} | {
        name: ArmReport(role="candidate", label=name, baseline="plain", flags=[f"--{name}"])
        for name in (*candidates, *missing)
    }
    comparisons = {name: compare_runs([runs["plain"]], [run]) for name, run in candidates.items()}
    for name in answers:
        comparisons[name].answers = "not_equivalent"
    arms = {name: summarize(run) for name, run in runs.items()}
    return ranked(
        Study(
            name="s", source="measured", status=status, folder="", arms=arms, comparisons=comparisons, details=details
        )
    )


def test_the_fastest_clear_winner_is_recommended_with_those_that_tie_with_it():
    study = study_of(good=made_up_run(500), best=made_up_run(400), near=made_up_run(403), bad=made_up_run(900))
    assert [rank.arm for rank in study.ranking] == ["best", "near", "good", "plain", "bad"]
    assert (study.recommendation.flags, study.recommendation.ties) == (["--best"], ["near"])
    assert conclusion(study)[0].startswith("Use best, with `--best`: it finishes 50% more tasks an hour than plain")


def test_a_lead_within_the_noise_keeps_the_baseline():
    study = study_of(lucky=made_up_run(597), bad=made_up_run(900))
    assert (study.ranking[0].arm, study.recommendation.arm, study.recommendation.ties) == ("lucky", "plain", ["lucky"])
    assert conclusion(study)[0] == "Keep the baseline, plain: no other arm is clearly faster."


def test_an_arm_that_lost_tasks_or_changed_the_answers_never_wins():
    broken = made_up_run(100, lost=dict.fromkeys(range(50), "errored"))
    study = study_of(broken=broken, wrong=made_up_run(200), good=made_up_run(500), answers=["wrong"])
    verdicts = [(rank.arm, rank.verdict) for rank in study.ranking]
    assert verdicts == [
        ("good", "faster"),
        ("plain", "baseline"),
        ("broken", "no_verdict"),
        ("wrong", "changes_answers"),
    ]
    assert study.recommendation.arm == "good"


def test_an_arm_that_repeats_the_changed_answers_of_its_baseline_never_wins():
    study = study_of(wrong=made_up_run(300), quicker=made_up_run(200), answers=["wrong"])
    study.details["quicker"].baseline = "wrong"
    study = ranked(study)
    assert [rank.verdict for rank in study.ranking] == ["baseline", "changes_answers", "changes_answers"]
    assert study.recommendation.arm == "plain"


def test_there_is_no_recommendation_without_a_verdict_or_before_every_arm_has_run():
    assert study_of(short=made_up_run(5, tasks=8), other=made_up_run(agents=8)).recommendation is None
    unfinished = study_of("interrupted", good=made_up_run(500), missing=["later"])
    assert unfinished.recommendation is None and "interrupted" in conclusion(unfinished)[0]


@pytest.mark.parametrize(("flags", "advice"), [(MTP, "Do not turn on mtp"), ([*MTP, "-O0"], "Do not use mtp")])
def test_speculation_is_blamed_only_where_it_is_the_one_difference(flags, advice):
    assert conclusion(study_of(mtp=made_up_run(900, args=flags)))[0].startswith(advice)
