"""The lookups against plain searches that try every place."""

import json
from collections import Counter
from fractions import Fraction
from random import Random

import pytest

from loadgen import Load, simulate
from loadgen.sim.acceptance.from_text import accepted_rates
from loadgen.sim.acceptance.lookups import NgramLookup, SuffixLookup
from loadgen.workload.conversation import TextSample, TextStep
from loadgen.workload.plain import WORDS


def matched(text, after, tail, most):
    return max(n for n in range(min(most, after, len(tail)) + 1) if text[after - n : after] == tail[len(tail) - n :])


def own_draft(text, least, most, count):
    length, after = max((matched(text, after, text, most), after) for after in range(len(text)))
    return (length, text[after : after + count]) if length >= least else (0, "")


def corpus_draft(text, replies, depth, count):
    places = set()
    for size in (2, 4):
        ends = [[end for end in range(size, len(r)) if r[end - size : end] == text[-size:]] for r in replies]
        places |= set([(number, found[-1]) for number, found in enumerate(ends) if found][-8:])
    lengths = {(number, after): matched(replies[number], after, text, depth) for number, after in places}
    best = (0, 0, "")
    for least in set(lengths.values()):
        alive = voters = [replies[n][after:] for n, after in sorted(places)[::-1] if lengths[n, after] >= least]
        chain, votes = "", 0
        while len(chain) < count and (alive := [voter for voter in alive if len(voter) > len(chain)]):
            token, most = Counter(voter[len(chain)] for voter in alive).most_common(1)[0]
            alive, chain, votes = [voter for voter in alive if voter[len(chain)] == token], chain + token, votes + most
        best = max(best, (Fraction(votes, len(voters)), least, chain))
    return best[1:]


def texts(count):
    rng = Random(1)
    return ["".join(rng.choices("abc"[: rng.randint(1, 3)], k=rng.randint(8, 50))) for _ in range(count)]


@pytest.mark.parametrize(("least", "most"), [(5, 5), (1, 1), (2, 7)])
def test_ngram_continues_the_last_of_the_longest_matches(least, most):
    for text in texts(30):
        for end in range(1, len(text)):
            assert NgramLookup(least, most).draft(text, end, 3) == own_draft(text[:end], least, most, 3)[1]


def test_suffix_also_matches_finished_replies():
    lookup, replies = SuffixLookup(6, remembers=True), []
    for text in texts(30):
        for end in range(6, len(text)):
            ours, theirs = own_draft(text[:end], 1, 6, 4), corpus_draft(text[:end], replies, 6, 4)
            assert lookup.draft(text, end, 4) == (theirs if theirs[0] > ours[0] else ours)[1]
        lookup.finish(text, 5)
        replies.append(text[2:])


def step(prompt, reply, output_tokens=None):
    asked, said = ({"role": role, "content": text} for role, text in (("user", prompt), ("assistant", reply)))
    return TextStep([json.dumps(asked).encode()], json.dumps(said).encode(), output_tokens)


def test_steps_without_a_match_count_and_so_does_reasoning_that_was_not_logged():
    words = " ".join(f"w{number}" for number in range(404))

    def rates(*given):
        return accepted_rates(NgramLookup(5, 5), 3, TextSample([[step(*given)]], str.split))

    assert rates(words, words) == (round(100 / 104, 4),) * 3
    assert rates(words, words, 405 + 896) == (0.1,) * 3
    assert rates("Hello", words) == (0, 0, 0)
    assert rates(words, "w1 w2") is None


@pytest.mark.parametrize(("copies", "length"), [(True, 3.8), (False, 1)])
def test_a_simulation_takes_it_from_the_log(tmp_path, copies, length):
    rng, lines = Random(0), []
    for _ in range(4):
        asked, other = (" ".join(rng.choices(WORDS, k=200)) for _ in range(2))
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": asked if copies else other}]
        lines.append(json.dumps({"messages": turns}))
    (log := tmp_path / "log.jsonl").write_text("\n".join(lines))
    flags = "--spec-method ngram --spec-tokens 3"
    summary = simulate("qwen3-8b", Load(trace=log), card="l40s", vllm_flags=flags, out=tmp_path / "run")
    assert summary.calibration.acceptance == "from_text"
    assert summary.calibration.drafts.length == pytest.approx(length, abs=0.1)
