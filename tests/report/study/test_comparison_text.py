import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

from loadgen.analysis.comparison.compare import compare_runs
from loadgen.analysis.run.summarize import summarize
from loadgen.report.study.comparison import comparison_table, verdict_sentences
from tests.analysis.made_up_runs import MTP, made_up_run
from tests.places import RECORDINGS

HOST = RECORDINGS / "host-a"


def published(per_hour, *, short=0, none=0, **more):
    def cached(task):
        return 1200 if task < short * 192 else 0 if task >= (1 - none) * 192 else 1600

    return made_up_run(3600 * 117 / per_hour, solved=set(range(117)), cached=cached, **more)


BASELINE = published(752, joules=1813 * 117)
CANDIDATE = published(330, short=0.51, none=0.333, kv=19_727, args=MTP)
CONTROL = published(467, short=0.01, none=0.162, kv=19_521)


def sentences(candidate, control=None, baseline=BASELINE, **from_study):
    comparison = replace(compare_runs([baseline], [candidate], control=[control] if control else []), **from_study)
    return verdict_sentences(
        comparison,
        candidate="MTP 1",
        baseline=summarize(baseline),
        candidate_summary=summarize(candidate),
        control=control and summarize(control),
    )


def test_the_published_study_in_words():
    *text, interval, turning, reverse = sentences(
        CANDIDATE, CONTROL, plain_change=532 / 392 - 1, reverse_control=790, turning_acceptance=0.62
    )
    assert text == [
        "Leave MTP 1 off: it solves 56% fewer tasks an hour, "
        "though it makes 36% more tokens a second on short prompts.",
        "Two thirds of the loss is the memory that it takes from the KV cache.",
        "The rest goes with worse reuse than the control's: 51% of its steps are one block short, against 1%, "
        "and 33% compute their history again, against 16%.",
    ]
    assert reverse == "Given the baseline's KV size, it solves 5% more tasks an hour."
    assert interval.startswith("The change lies between −57% and −55% (at 95%; provisional")
    assert "62% of first drafts" in turning


def test_a_loss_that_no_acceptance_would_turn():
    assert sentences(CANDIDATE, acceptance_can_turn=False)[-1] == "By simulation, no draft acceptance would turn this."


def test_a_loss_that_is_not_memory():
    text = sentences(published(648, kv=27_405, args=MTP), published(760, kv=27_190))
    assert text[1].startswith("None of the loss is the memory")
    assert "cost of drafting" in text[2]


def test_without_a_control_memory_is_only_a_suspect():
    assert "46% smaller" in sentences(CANDIDATE)[1]
    assert "A control would say" in sentences(CANDIDATE)[1]


def test_a_smaller_cache_alone_is_its_own_control():
    assert sentences(CONTROL)[1].endswith("16% of its steps compute their history again, against 0%.")


@pytest.mark.parametrize(
    ("plain_change", "ending"), [(-0.3, "noise. It makes 30% fewer"), (0.3, "noise, though it makes 30% more")]
)
def test_tokens_are_set_against_tasks_only_where_they_disagree(plain_change, ending):
    assert ending in sentences(published(747), plain_change=plain_change)[0]


def test_drafting_is_not_blamed_where_both_caches_thrash():
    def thrashing(per_hour, kv, preemptions, **more):
        return published(per_hour, none=0.85, kv=kv, counters={"vllm:num_preemptions_total": preemptions}, **more)

    candidate, baseline = thrashing(300, 19_727, 379, args=MTP), thrashing(400, 36_253, 27)
    assert "A control would say" in sentences(candidate, baseline=baseline)[1]
    assert "preempts 379 requests, against 90" in sentences(candidate, thrashing(350, 19_521, 90), baseline)[2]


def test_on_and_off_are_said_only_of_added_speculation():
    assert sentences(published(900, args=MTP))[0] == "Turn MTP 1 on: it solves 20% more tasks an hour."
    assert sentences(published(900))[0] == "Faster: MTP 1 solves 20% more tasks an hour."
    first, second, *_ = sentences(published(900, args=MTP, agents=8))
    assert (first.startswith("Faster"), "differ in more than" in second) == (True, True)


def test_speculation_gets_no_credit_for_a_larger_cache():
    first, second, *_ = sentences(published(900, args=MTP, kv=39_042), baseline=CONTROL)
    assert first.startswith("Faster: MTP 1")
    assert second == "Its KV cache is 100% larger: 0% of its steps compute their history again, against 16%."


def test_an_inconclusive_result_says_what_it_rules_out():
    first, second = sentences(published(747), interval=(-0.04, 0.026))
    assert first == "No clear difference: MTP 1 solves 0.7% fewer tasks an hour, which is within the noise."
    assert second.startswith("A loss of more than 4% and a gain of more than 2.6% are ruled out")


def test_an_unfit_run_claims_nothing():
    (text,) = sentences(published(900, status="interrupted"), reverse_control=800, turning_acceptance=0.5)
    assert text.startswith("No verdict on MTP 1. The candidate is a partial run")


@pytest.mark.parametrize("verdict", ["faster", "inconclusive"])
def test_changed_answers_override_a_win(verdict):
    text = sentences(published(900, args=MTP), answers="not_equivalent", verdict=verdict)
    assert text[0].startswith("Leave MTP 1 off: it changes the answers")
    assert "ruled out" not in " ".join(text)


def test_simulated_figures_are_marked():
    baseline, candidate = (published(rate, source="simulated") for rate in (752, 330))
    assert "(simulated)" in sentences(candidate, baseline=baseline)[0]
    assert comparison_table([("a", summarize(baseline))])[0][0] == "Server (simulated)"
    _, rows = comparison_table([("a", summarize(BASELINE)), ("b", summarize(candidate))])
    assert [row[0] for row in rows] == ["a", "b (simulated)"]


def test_the_table():
    header, rows = comparison_table([("none", summarize(BASELINE)), ("MTP 1", summarize(CANDIDATE))])
    assert header == ["Server", "KV tokens", "Solved/h", "Cached", "Full", "One short", "None", "J/solved"]
    assert rows[0] == ["none", "36,253", "752", "41%", "100%", "0%", "0%", "1,813"]
    assert rows[1][-3:] == ["51%", "33%", "–"]
    header, rows = comparison_table([("graded", summarize(BASELINE)), ("not", summarize(made_up_run(600)))])
    assert (header[2], header[-1], rows[1][2]) == ("Tasks/h", "J/task", "1,152")


def test_the_command():
    folders = [HOST / arm / "tools-4-agents" for arm in ("plain-104", "mtp1-59")]
    command = [sys.executable, "-m", "loadgen", "compare", *folders, "--control", folders[0]]
    text, data = (
        subprocess.run(command + more, capture_output=True, text=True, check=True) for more in ([], ["--json"])
    )
    assert "Leave mtp1-59 off: it finishes 32% fewer tasks an hour." in text.stdout
    assert "By simulation" in text.stdout
    assert "does not match" in text.stderr
    result = json.loads(data.stdout)
    assert (result["verdict"], result["memory_share"], len(result["interval"])) == ("slower", 0, 2)
