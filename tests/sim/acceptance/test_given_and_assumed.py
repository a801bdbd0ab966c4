from dataclasses import replace

import pytest

from loadgen import InputError, Load, compare, simulate
from loadgen.analysis.run.steady_window import task_rate
from loadgen.core.vllm.draft_rates import rates_for
from loadgen.sim.acceptance.break_even import find_break_even
from loadgen.sim.acceptance.given import given_rates, read_acceptance
from loadgen.sim.acceptance.published import published_lengths
from loadgen.sim.acceptance.rates import DraftRates
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.simulate import shapes_of
from loadgen.sim.simulation import Simulation
from loadgen.workload.sources import make_workload
from tests.core.vllm.test_acceptance_log import line

MODEL, CARD = "qwen3.5-27b-int4", "h100-sxm"
SMALL = ["--max-model-len", "16384", "--max-num-seqs", "32"]
MTP_3 = [*SMALL, "--spec-method", "mtp", "--spec-tokens", "3"]
START = (
    "INFO non-default args: {'max_num_seqs': 32, 'speculative_config': {'method': 'mtp', 'num_speculative_tokens': 2}}"
)


def rates(shares=(), length=None, flags=MTP_3):
    return given_rates(read_acceptance(shares, length), resolve_setup(MODEL, CARD, None, flags).draft())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"length": 1.875}, (0.5, 0.25, 0.125)),
        ({"length": "4"}, (1, 1, 1)),
        ({"length": 1}, (0, 0, 0)),
        ({"length": "Mean acceptance length: 1.875"}, (0.5, 0.25, 0.125)),
        ({"shares": "Avg Draft acceptance rate: 100.0%"}, (1, 1, 1)),
        ({"shares": line([0.8, 0.5, 0.4], 100)}, (0.8, 0.5, 0.4)),
        ({"shares": "[0.62]"}, (0.62,)),
        ({"shares": [0.62]}, (0.62,)),
    ],
)
def test_each_form_gives_its_rates(given, expected):
    assert rates(**given).rates == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"shares": "0.62"}, r"it is 2.86 tokens a step.*first draft it is 2.24"),
        ({"shares": 0.62}, "may mean two things"),
        ({"shares": "2.6"}, "Tokens a step are --acceptance-length"),
        ({"length": 4.2}, "yields at most 4 tokens"),
        ({"length": 0.7}, "at least 1"),
        ({"length": "nan"}, "at least 1"),
        ({"length": "high"}, "such as 2.6"),
        ({"length": 2, "shares": [0.5]}, "Give one of them"),
        ({"length": 2, "flags": SMALL}, "--acceptance-length is for a server that drafts"),
    ],
)
def test_what_cannot_be_meant_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        rates(**given)


def test_a_log_counts_as_a_file_and_among_the_flags_for_its_own_method(tmp_path):
    (log := tmp_path / "server.log").write_text(f"{START}\n{line([0.8, 0.5], 2000)}\n")
    assert rates(length=str(log)) == rates(flags=[str(log)]) == DraftRates((0.8, 0.5), "logged", 2000)
    assert rates(flags=[str(log), "-sc.method", "ngram", "-sc.num_speculative_tokens", "2"]) is None


def test_the_default_follows_the_method_and_the_depth():
    assert published_lengths("mtp", 3) == (2.49, 3.08, 3.9)
    assert published_lengths("eagle3", 3) == (1.09, 2.3, 2.88)
    for method in ("mtp", "gemma_mtp", "eagle", "dflash", "dspark", "draft_model", "ngram_gpu", "suffix"):
        for depth in range(1, 17):
            lowest, usual, highest = published_lengths(method, depth)
            assert 1 < lowest < usual < highest <= depth + 1


@pytest.mark.parametrize("load", [Load(agents=1, limit=12), Load(agents=8, limit=48), Load(tasks="support", limit=12)])
def test_the_effect_that_is_worked_out_is_that_of_a_simulation(load):
    setup = resolve_setup(MODEL, CARD, None, MTP_3)
    simulation = Simulation(server=setup.start(), hardware=setup.hardware, agents=load.agents or 4, sampled=False)
    tasks = list(shapes_of(make_workload(load)))
    run = simulation.run(tasks)
    drafts = run.info.calibration.drafts
    for length, speed in zip(drafts.length_range, drafts.speed_range, strict=True):
        other = replace(simulation, acceptance=DraftRates(rates_for(length, 3), "given")).run(tasks)
        assert speed == pytest.approx(task_rate(other).value / task_rate(run).value, abs=0.04)
        assert run.info.calibration.rate_factors[0] < speed < run.info.calibration.rate_factors[1]


def test_an_assumed_acceptance_widens_the_interval_and_the_break_even_is_a_tie(tmp_path):
    def run(name, flags, **given):
        load = Load(plain=True, agents=1, limit=16)
        return simulate(MODEL, load, card=CARD, vllm_flags=flags, out=tmp_path / name, **given).folder

    off = run("off", SMALL)
    assumed, given = compare(off, run("assumed", MTP_3)), compare(off, run("given", MTP_3, acceptance_length=3.08))
    assert assumed.change == given.change
    assert assumed.interval[0] < given.interval[0] - 0.1 and assumed.interval[1] > given.interval[1] + 0.1
    lowest = compare(off, run("lowest", MTP_3, acceptance_length=assumed.published_lengths[0]))
    assert assumed.interval[0] < lowest.change
    tie = compare(off, run("tie", MTP_3, acceptance_length=assumed.break_even_length))
    assert tie.change == pytest.approx(0, abs=0.03)
    assert compare(tmp_path / "assumed", off).break_even_length == assumed.break_even_length


@pytest.mark.parametrize(("ratio", "expected"), [(1.25, 2), (0.9, 3.75), (2.5, None), (0.5, None), (1, 3)])
@pytest.mark.parametrize("guessed_share", [0.1, 0.5, 1])
def test_the_search_finds_the_tie_or_that_there_is_none(ratio, expected, guessed_share):
    def speed_with(drafts):
        return 1 / (0.5 + 0.5 * 3 / (1 + sum(drafts.rates)))

    assert find_break_even(ratio, 3, 3, guessed_share, speed_with) == expected
