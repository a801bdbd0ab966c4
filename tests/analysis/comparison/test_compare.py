from math import exp, log, sqrt
from random import Random

import pytest
from msgspec.structs import replace
from scipy import stats

from benchmarks import false_alarms
from loadgen import compare
from loadgen.analysis.comparison.compare import compare_runs
from loadgen.analysis.estimate import Estimate, simulated_ratio
from loadgen.core.accuracy import Calibration, Spread
from loadgen.core.records import SolveRate
from loadgen.core.run_folder import write_run
from tests.analysis.made_up_runs import MTP, made_up_run, relaunched, uneven
from tests.places import RECORDINGS

SOLVED_TASKS = {
    "the first": lambda count, seed: set(range(count)),
    "evenly spread": lambda count, seed: {task * 192 // count for task in range(count)},
    "at random": lambda count, seed: set(Random(seed).sample(range(192), count)),
}
TIMINGS = {
    "regular": lambda seed: {},
    "sparse": lambda seed: {"busy": 0.001},
    "uneven": lambda seed: {"lengths": uneven(0)},
}


def width(comparison):
    low, high = comparison.interval
    return log((1 + high) / (1 + low)) / 2


@pytest.mark.parametrize("graded_controls", [True, False])
@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize("which", SOLVED_TASKS)
def test_the_published_study(tmp_path, which, timing, graded_controls):
    def folder(seed, solved, per_hour, kv, *, graded=True, **more):
        tasks = SOLVED_TASKS[which](solved, seed) if graded else None
        (path := tmp_path / str(seed)).mkdir()
        write_run(path, made_up_run(3600 * solved / per_hour, solved=tasks, kv=kv, **TIMINGS[timing](seed), **more))
        return path

    baseline = folder(0, 117, 752, 36_253)
    mtp = compare(baseline, folder(1, 117, 330, 19_727, args=MTP), folder(2, 117, 467, 19_521, graded=graded_controls))
    ngram = compare(baseline, folder(3, 114, 648, 27_405), folder(4, 117, 760, 27_190, graded=graded_controls))
    repeat = compare(baseline, folder(5, 116, 747, 36_253))

    assert (round(mtp.change, 2), round(mtp.memory_share, 2), mtp.verdict) == (-0.56, 0.68, "slower")
    assert (mtp.metric, mtp.provisional, mtp.adds_speculation) == ("solved_per_hour", True, True)
    assert mtp.control == pytest.approx(467)
    assert len(mtp.warnings) == (not graded_controls)
    assert (round(ngram.change, 2), ngram.memory_share) == (-0.14, 0)
    assert ngram.verdict == "slower" or which == "at random"
    assert (repeat.verdict, repeat.memory_share) == ("inconclusive", None)


def test_recorded_runs_in_the_smallest_form():
    comparison = compare(*(RECORDINGS / "host-a" / arm / "tools-4-agents" for arm in ("plain-104", "mtp1-59")))
    assert comparison.change == pytest.approx(669 / 991 - 1, abs=0.001)
    assert (comparison.metric, comparison.verdict, comparison.like_for_like) == ("tasks_per_hour", "slower", True)
    assert ["synthetic" in warning for warning in comparison.warnings] == [True]


def test_perfectly_regular_runs_do_not_make_a_tiny_change_significant():
    def verdict(wall_s, launches):
        return compare_runs(relaunched(made_up_run(600), launches), relaunched(made_up_run(wall_s), launches)).verdict

    assert [verdict(597, 1), verdict(597, 3), verdict(570, 1), verdict(570, 3)] == 2 * ["inconclusive"] + 2 * ["faster"]


def test_the_interval_moves_with_the_clock_and_mirrors_when_the_arms_swap():
    baseline = made_up_run(lengths=uneven(1))
    same, quicker = (compare_runs([baseline], [made_up_run(wall_s, lengths=uneven(2))]) for wall_s in (600, 300))
    swapped = compare_runs([made_up_run(300, lengths=uneven(2))], [baseline])
    assert (quicker.change, swapped.change) == (pytest.approx(1), pytest.approx(-0.5))
    assert width(same) == pytest.approx(width(quicker)) == pytest.approx(width(swapped))


def test_the_sizes_of_shared_tasks_cancel_in_any_order_and_under_any_numbers():
    baseline, order = made_up_run(lengths=uneven(1)), Random(0).sample(range(192), 192)
    shuffled = made_up_run(lengths=uneven(1), order=order)
    renumbered = replace(
        shuffled,
        **{
            kind: [replace(record, task=order.index(record.task)) for record in getattr(shuffled, kind)]
            for kind in ("steps", "tasks", "workload")
        },
    )
    unrelated = compare_runs([baseline], [made_up_run(lengths=uneven(2))])
    for candidate in (shuffled, renumbered):
        comparison = compare_runs([baseline], [candidate])
        assert width(comparison) < width(unrelated) / 3
        assert comparison.like_for_like


def test_a_slow_spell_in_either_order_widens_the_interval():
    order = Random(0).sample(range(192), 192)
    spell = [2.0 if task in order[:48] else 1.0 for task in range(192)]
    steady = made_up_run()
    together = compare_runs([steady], [made_up_run(lengths=spell, order=order)])
    scattered = compare_runs([steady], [made_up_run(lengths=spell)])
    assert width(together) > 3 * width(scattered)


def test_luck_in_grading_widens_the_interval():
    def with_solved(seed):
        return [made_up_run(solved=SOLVED_TASKS["at random"](117, seed))]

    assert width(compare_runs(with_solved(0), with_solved(1))) > 4 * width(compare_runs(with_solved(0), with_solved(0)))


def test_rounds_are_paired_so_that_drift_cancels():
    before, after = [500, 600, 700, 800], [480, 566, 672, 752]
    comparison = compare_runs([made_up_run(s) for s in before], [made_up_run(s) for s in after])
    assert (comparison.verdict, comparison.interval_basis, comparison.provisional) == ("faster", "launches", False)
    assert comparison.launches == (4, 4)
    reference = stats.ttest_rel([log(s) for s in before], [log(s) for s in after]).confidence_interval()
    assert comparison.interval == pytest.approx([exp(end) - 1 for end in reference], abs=0.003)


def test_launches_that_disagree_outweigh_runs_that_look_steady():
    comparison = compare_runs([made_up_run(s) for s in (500, 700)], [made_up_run(s) for s in (450, 600, 520)])
    assert (comparison.verdict, comparison.change > 0.1) == ("inconclusive", True)
    one_sided = compare_runs([made_up_run(s) for s in (500, 700)], [made_up_run(540)])
    assert (one_sided.verdict, one_sided.provisional) == ("inconclusive", True)


def test_a_run_too_short_for_batches_has_no_interval():
    comparison = compare_runs([made_up_run(60, tasks=8)], [made_up_run(20, tasks=8)])
    assert (comparison.change, comparison.interval, comparison.verdict) == (pytest.approx(2), None, "inconclusive")
    assert "--limit 12" in comparison.why_no_interval


def simulated(wall_s, card="l4", **calibration):
    rate = SolveRate(value=0.6, basis="assumed")
    return [made_up_run(wall_s, source="simulated", card=card, calibration=Calibration(**calibration), solve_rate=rate)]


@pytest.mark.parametrize(
    ("calibration", "verdict"),
    [
        ({"status": "data_sheet", "ratio_error": 0.08, "rate_factors": (0.7, 1.2)}, "faster"),
        ({"status": "data_sheet", "ratio_error": 0.11}, "inconclusive"),
        ({"status": "fitted", "ratio_error": 0.03, "spread": Spread(seeds=7, lowest=90, highest=110)}, "inconclusive"),
    ],
)
def test_a_simulated_change_must_exceed_the_simulators_error(calibration, verdict):
    comparison = compare_runs(simulated(660, **calibration), simulated(600, **calibration))
    assert (comparison.verdict, comparison.source) == (verdict, "simulated")
    assert (comparison.interval_basis, comparison.metric) == ("simulator_error", "solved_per_hour")
    assert simulated_ratio(Estimate(100), Estimate(110), *[Calibration(**calibration)] * 2).verdict == verdict


def test_memory_share_is_held_within_0_and_1_and_needs_a_loss():
    def share(candidate_s, control_s):
        return compare_runs(
            [made_up_run(600)], [made_up_run(candidate_s, kv=20_000)], control=[made_up_run(control_s, kv=20_000)]
        ).memory_share

    assert [share(1200, 800), share(1200, 1500), share(1200, 590)] == [pytest.approx(0.5), 1, 0]
    assert [share(603, 602), share(400, 800)] == [None, None]


def test_a_candidate_that_solves_nothing_is_slower_however_quickly_it_fails():
    def against(solved):
        return compare_runs([made_up_run(600, solved=set(range(solved)))], [made_up_run(300, solved=set())])

    assert (against(100).change, against(100).verdict) == (-1, "slower")
    assert against(2).verdict == "inconclusive"
    assert (against(0).metric, "solved no task" in against(0).warnings[0]) == ("tasks_per_hour", True)


def test_two_simulated_runs_of_a_thrashing_cache_are_seldom_called_different():
    rng, pairs = Random(0), 60
    runs = false_alarms.simulate_runs(false_alarms.Case("thrashing", 24, "shuffled"), 12, rng)
    for grade, launches, found in ((False, 1, 0.4), (True, 1, 1.2), (False, 3, 0.4)):
        score = false_alarms.score(runs, grade=grade, launches=launches, pairs=pairs, rng=rng)
        assert score.false_alarms <= 0.05 + 3 * sqrt(0.05 * 0.95 / pairs)
        assert score.smallest_gain < found


def test_two_settings_on_one_card_get_the_error_of_a_ratio_and_two_cards_that_of_both_rates():
    errors = {"status": "data_sheet", "ratio_error": 0.05, "rate_factors": (0.7, 1.1), "spread": None}
    ratio = simulated_ratio(Estimate(100), Estimate(200), *[Calibration(**errors)] * 2)
    assert ratio.change_interval == pytest.approx((2 / 1.05 - 1, 2 * 1.05 - 1))
    one_card = compare_runs(simulated(600, **errors), simulated(300, **errors))
    two_cards = compare_runs(simulated(600, **errors), simulated(300, card="b200", **errors))
    assert width(one_card) == pytest.approx(log(1.05), abs=0.01)
    assert width(two_cards) == pytest.approx(sqrt(log(0.7) ** 2 + log(1.1) ** 2), abs=0.01)


def test_against_a_real_server_a_simulation_that_reads_fast_widens_the_interval_downwards():
    real = [made_up_run(600, solve_rate=SolveRate(value=0.6, basis="assumed"))]
    comparison = compare_runs(real, simulated(600, status="data_sheet", rate_factors=(0.7, 1.1)))
    assert comparison.interval == pytest.approx((-0.3, 0.1), abs=0.01)
