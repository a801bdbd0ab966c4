"""What `equivalent` may claim, and when it may not be said."""

import shutil

import pytest

from loadgen import compare_lossless


def test_equivalent_lists_what_was_exercised(record, baseline):
    comparison = compare_lossless(baseline, record())
    assert comparison.verdict == "equivalent"
    listed = "\n".join(comparison.exercised)
    for condition in ("the candidate drafted", "40 prompts alone", "cached prefixes, under load", "128 to 513 tokens"):
        assert condition in listed


@pytest.mark.parametrize(
    ("settings", "condition"),
    [
        ({"speculating": False}, "speculation: the candidate drafted no tokens"),
        ({"missing_routes": ("/metrics",)}, "speculation: without the candidate's metrics"),
        ({"caching": False}, "tool conversations resumed from cached prefixes, alone: no step hit"),
        ({"max_num_seqs": 1}, "prompts under load: the candidate ran one request at a time"),
        ({"missing_routes": ("/tokenize",)}, "prompt scores"),
        ({"max_model_len": 200}, "tool conversations"),
    ],
)
def test_what_did_not_happen_is_not_claimed(record, small_baseline, settings, condition):
    comparison = compare_lossless(small_baseline, record(limit=2, **settings))
    assert ["higher --limit" in doubt for doubt in comparison.doubts] == [True]
    assert any(text.startswith(condition) for text in comparison.not_exercised)
    assert not any(text.startswith(condition.partition(":")[0]) for text in comparison.exercised)


@pytest.mark.parametrize(("settings", "cause"), [({"seed": 1, "limit": 2}, "seeds"), ({"limit": 3}, "limits")])
def test_recordings_that_do_not_match(record, small_baseline, settings, cause):
    baseline, other = small_baseline, record(**settings)
    for comparison in (compare_lossless(baseline, other), compare_lossless(baseline, baseline, floor=other)):
        assert (comparison.verdict, comparison.findings) == ("inconclusive", [])
        assert f"different {cause}" in comparison.sentence


def test_other_prompts_do_not_match(record, small_baseline, tmp_path):
    (tmp_path / "own.jsonl").write_text('{"prompt": "Hello"}\n')
    assert (
        "different prompts"
        in compare_lossless(small_baseline, record(limit=2, prompts=tmp_path / "own.jsonl")).sentence
    )


def test_a_template_that_holds_the_date_is_blamed_before_speculation(record, baseline):
    today, tomorrow = (compare_lossless(baseline, record("stale_counts", date=date)) for date in (1, 2))
    assert today.verdict == "not_equivalent"
    assert (tomorrow.verdict, "today's date" in tomorrow.sentence) == ("inconclusive", True)


def test_a_recording_does_not_vouch_for_itself(record, baseline, tmp_path):
    copy, candidate = shutil.copytree(baseline, tmp_path / "copy"), record()
    for folders in ((baseline, baseline), (baseline, copy), (baseline, candidate, candidate)):
        comparison = compare_lossless(*folders)
        assert (comparison.verdict, "the same recording" in comparison.sentence) == ("inconclusive", True)


def test_too_few_prompts_can_show_a_fault_but_not_its_absence(record):
    small = record(limit=8)
    assert compare_lossless(small, record(limit=8)).verdict == "inconclusive"
    assert compare_lossless(small, record("garbage", limit=8)).verdict == "not_equivalent"


def test_requests_that_fail_on_both_servers_are_not_the_same_answer(record):
    broken = record(fails=lambda body: "belongs to" in str(body.get("messages")))
    comparison = compare_lossless(broken, broken)
    assert comparison.verdict == "inconclusive"
    assert comparison.parts[0].compared == 30
    assert "10 of 40 requests failed" in comparison.sentence


def test_a_background_that_fails_is_no_load(record, baseline):
    comparison = compare_lossless(baseline, record(fails=lambda body: body.get("ignore_eos")))
    assert comparison.verdict == "inconclusive"
    assert "prompts under load" in comparison.not_exercised


def test_without_logprobs_a_change_is_undecided_but_garbage_is_still_found(record, baseline):
    blind = {"refused_fields": ("logprobs",)}
    comparison = compare_lossless(baseline, record("wrong_state", **blind))
    assert comparison.verdict != "equivalent"
    assert not any(part.faults or part.near_ties for part in comparison.parts)
    assert [finding.kind for finding in compare_lossless(baseline, record("garbage", **blind)).findings] == [
        "degenerate"
    ]


def test_a_server_without_token_ids_is_compared_by_text(record, baseline):
    plain = {"refused_fields": ("return_token_ids", "return_tokens_as_token_ids")}
    assert compare_lossless(record(ties=0.5, **plain), record(ties=0.5, noise_seed=1, **plain)).verdict == "equivalent"
    assert compare_lossless(baseline, record(ties=0, **plain)).findings == []


def test_lines_that_have_gone_missing_are_noticed(baseline, tmp_path):
    cut = shutil.copytree(baseline, tmp_path / "cut")
    lines = (cut / "replies.jsonl").read_bytes().splitlines(keepends=True)
    (cut / "replies.jsonl").write_bytes(b"".join(lines[:-10]))
    assert compare_lossless(baseline, cut).verdict == "inconclusive"
