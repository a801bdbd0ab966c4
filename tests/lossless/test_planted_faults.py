"""Each published fault is found and named, and noise is not."""

import pytest

from loadgen import compare_lossless


def named(comparison):
    return {finding.kind: finding for finding in comparison.findings}


def test_a_request_resumed_from_the_wrong_state(record):
    comparison = compare_lossless(record(limit=200, speculating=False), record("wrong_state", limit=200))
    findings = named(comparison)
    assert comparison.verdict == "not_equivalent"
    assert (
        {"repeated_token", "skipped_token"}
        <= findings.keys()
        <= {"repeated_token", "skipped_token", "logprob_swing", "accuracy"}
    )
    assert {finding.condition for finding in findings.values()} == {"only under load"}
    assert all("--no-enable-prefix-caching" in finding.way_out for finding in findings.values())
    worst = findings["repeated_token"].examples[0]
    assert worst.candidate[0] == worst.shared[-1]
    assert worst.candidate[1:4] == worst.baseline[:3]
    assert 1 < worst.swing <= 22.2


@pytest.mark.parametrize("fault", ["garbage", "nan_logits"])
def test_garbage_from_four_requests_up(record, baseline, fault):
    comparison = compare_lossless(baseline, record(fault))
    (finding,) = comparison.findings
    assert (finding.kind, finding.condition) == ("degenerate", "from 4 requests up")
    assert "--max-num-seqs 2" in finding.way_out
    assert "from 4 requests up" in comparison.sentence


def test_the_way_out_of_garbage_works_and_the_verdict_says_what_it_leaves_untested(record, baseline):
    comparison = compare_lossless(baseline, record("garbage", max_num_seqs=2))
    assert comparison.verdict == "equivalent"
    assert "40 prompts beside 16 other requests, with up to 2 running at once" in comparison.exercised
    assert any(text.startswith("more than 2 at once") for text in comparison.not_exercised)


def test_stale_counts_cost_accuracy(record):
    findings = named(compare_lossless(record(limit=100, speculating=False), record("stale_counts", limit=100)))
    assert findings.keys() == {"accuracy", "logprob_swing"}
    assert findings["accuracy"].condition == "even alone"
    assert findings["accuracy"].p_value < 0.0025
    assert "0.19" in findings["accuracy"].way_out


@pytest.mark.parametrize("fault", ["prompt_scores", "nan_scores"])
def test_prompt_scores_up_to_the_graph_size(record, baseline, fault):
    (finding,) = compare_lossless(baseline, record(fault)).findings
    assert (finding.kind, finding.condition) == ("prompt_logprobs", "up to 512 tokens")
    assert "--enforce-eager" in finding.way_out
    assert ("NaN" in finding.summary) == (fault == "nan_scores")


def test_twenty_seeds_of_near_tie_noise_raise_no_alarm(record):
    """Every other seed has ten times the published share of ties."""
    machines = [{"seed": 1, "ties": 0.047}, {"seed": 2, "ties": 0.47}]
    latest, near_ties = [record(noise_seed=-1, **machine) for machine in machines], 0
    for seed in range(20):
        before, latest[seed % 2] = latest[seed % 2], record(noise_seed=seed, **machines[seed % 2])
        comparison = compare_lossless(before, latest[seed % 2])
        assert (seed, comparison.verdict, comparison.findings) == (seed, "equivalent", [])
        near_ties += sum(part.near_ties for part in comparison.parts)
    assert near_ties > 200


def test_near_ties_that_all_go_wrong_are_still_no_finding(record):
    comparison = compare_lossless(record(ties=1, tie_side=1), record(ties=1, tie_side=-1))
    alone = comparison.parts[0]
    assert alone.candidate.accuracy < 0.3 < 0.8 < alone.baseline.accuracy
    assert (comparison.findings, comparison.verdict) == ([], "inconclusive")
    assert any("right answers at near-ties" in doubt for doubt in comparison.doubts)


def test_another_model_is_not_equivalent(record, baseline):
    comparison = compare_lossless(baseline, record(model="another"))
    assert comparison.verdict == "not_equivalent"
    assert not any(finding.way_out for finding in comparison.findings)


def test_the_floor_forgives_a_noisy_machine_but_not_a_fault_on_it(record):
    noisy = {"ties": 0.5, "noise_nats": 1.8}
    first, second, third = (record(noise_seed=seed, **noisy) for seed in range(3))
    unsure = compare_lossless(first, third)
    assert (unsure.verdict, "--floor" in unsure.sentence) == ("inconclusive", True)
    assert compare_lossless(first, record("wrong_state", **noisy)).verdict == "not_equivalent"
    forgiven = compare_lossless(first, third, floor=second)
    assert forgiven.verdict == "equivalent"
    assert 1 < forgiven.floor_swing < forgiven.swing_limit
    assert compare_lossless(first, record("wrong_state", **noisy), floor=second).verdict == "not_equivalent"


def test_a_floor_with_wrong_scores_does_not_excuse_them(record, baseline):
    faulty = record("prompt_scores")
    assert compare_lossless(baseline, faulty, floor=faulty).verdict == "inconclusive"


def test_a_faulty_floor_vouches_for_nothing(record, baseline):
    faulty = record("wrong_state")
    comparison = compare_lossless(baseline, record("wrong_state", noise_seed=1), floor=faulty)
    assert comparison.verdict == "inconclusive"
    assert "disagrees with itself" in comparison.sentence
    assert compare_lossless(baseline, record("garbage"), floor=faulty).verdict == "not_equivalent"
