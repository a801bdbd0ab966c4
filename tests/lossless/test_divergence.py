from dataclasses import replace

import pytest

from loadgen.lossless.findings import ReplyPair, first_divergence, sign_test
from loadgen.lossless.recording import Part, RecordedReply, Token
from loadgen.lossless.results import is_garbage, is_right, loops

PART = Part(name="prompts_alone", material="prompts", probes=1, concurrency=1)


def reply(text, top=None, **fields):
    tokens = [Token(ord(char), char) for char in text]
    if top:
        tokens[0] = Token(ord(text[0]), text[0], top[text[0]], [(ord(char), value) for char, value in top.items()])
    return RecordedReply(part=PART.name, probe=0, prompt="", text=text, tokens=tokens, **fields)


@pytest.mark.parametrize(
    ("baseline", "candidate", "position", "change"),
    [
        ("214134.", "2144134.", 3, "repeated_token"),
        ("214134.", "2141344.", 6, "repeated_token"),
        ("21789.", "2121789.", 2, "repeated_token"),
        ("214134.", "21134.", 2, "skipped_token"),
        ("24413.", "2413.", 2, "skipped_token"),
        ("214134.", "214434.", 3, "other"),
        ("214134.", "2149134.", 3, "other"),
        ("214", "2141", 3, "other"),
    ],
)
def test_the_kind_of_change(baseline, candidate, position, change):
    divergence = first_divergence(reply(baseline), reply(candidate))
    assert (divergence.position, divergence.change) == (position, change)


def test_a_reply_that_a_shorter_context_cut_has_not_diverged():
    assert first_divergence(reply("21413"), reply("214", finish_reason="length")) is None


@pytest.mark.parametrize(
    ("ours", "theirs", "swing", "judgement"),
    [
        ({"a": -0.6, "b": -0.7}, {"b": -0.6, "a": -0.75}, 0.25, "near_tie"),
        ({"a": -0.5, "b": -1.0}, {"b": -0.5, "a": -1.0}, 1.0, "near_tie"),
        ({"a": -0.5, "b": -1.0}, {"b": -0.5, "a": -1.25}, 1.25, "fault"),
        ({"a": -0.1, "c": -6.1}, {"b": -0.5, "a": -1.0}, 6.5, "fault"),  # b is at most as likely as c
        ({"a": -2.0, "c": -2.25}, {"b": -2.0, "a": -2.25}, 0.5, "undecided"),  # the bound shows neither
        ({"a": -0.1, "b": -5.1}, {"b": -5.1, "a": -0.1}, 5.0, "fault"),  # the same logprobs, but b was let through
    ],
)
def test_the_swing(ours, theirs, swing, judgement):
    baseline, candidate = reply("a", ours), reply("b", theirs)
    pair = ReplyPair(PART, baseline, candidate, first_divergence(baseline, candidate))
    assert (pair.swing, pair.judgement) == (pytest.approx(swing), judgement)
    assert pair.divergence.swing_is_bound == ("b" not in ours)
    assert replace(pair, swing_limit=10).judgement != "fault"


def test_the_sign_test_is_exact():
    assert sign_test(9, 1) == pytest.approx(11 / 1024)
    assert sign_test(0, 0) == 1


@pytest.mark.parametrize(
    ("text", "right"),
    [("It is 214,134.", True), ("214134.0", True), ("2144134", False), ("1214134", False), ("214134.5", False)],
)
def test_grading(text, right):
    assert is_right(reply(text, answer="214134")) == right


def test_loops_and_garbage():
    assert loops(reply("So " + "and then " * 6, finish_reason="length"))
    assert not loops(reply("So " + "and then " * 6, finish_reason="stop"))
    assert not loops(reply("The river ran past the mill, and the miller slept on.", finish_reason="length"))
    assert is_garbage(reply("!!!!!!!!!!"))
    assert not is_garbage(reply("Well!\n\t----------------\n日本語"))
