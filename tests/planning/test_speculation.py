"""A plan's acceptance, its break-evens and its map by context."""

import pytest

from loadgen import InputError, Load, map_by_context, read_plan
from loadgen.report.html.page import as_page
from loadgen.report.plan.document import plan_document
from tests.planning.conftest import said

H100 = {"cards": ["h100-sxm"], "vllm_version": "0.36"}
DEPTHS = {"agents": [1], "speculation": ["none", "mtp-1", "mtp-3", "ngram-3"]}


@pytest.mark.parametrize(
    ("flags", "length", "depth", "rates"),
    [("", 1.875, 3, [0.5, 0.25, 0.125]), ("--spec-method mtp --spec-tokens 2", 1.75, 2, [0.5, 0.25, 0.125])],
)
def test_a_length_is_of_one_depth_and_is_carried_to_the_others(small_plan, flags, length, depth, rates):
    result = small_plan(flags=flags, sweep=DEPTHS | {"acceptance_length": length}, **H100)
    shallow, deep, lookup = result.advice[0].speculations
    assert (shallow.acceptance, deep.acceptance, lookup.acceptance_basis) == (rates[:1], rates, "assumed")
    assert f"that you gave, {length:.2f} tokens a step with {depth} drafts" in said(result)


def test_one_share_is_refused_where_a_row_has_several_drafts(small_plan):
    with pytest.raises(InputError, match=r"With 3 drafts, --acceptance 0.6 may mean two things"):
        small_plan(sweep=DEPTHS | {"acceptance": "0.6"})


def test_at_its_break_even_a_speculation_ties(small_plan, write_trace):
    question = {"load": {"trace": write_trace(output_tokens=400)}, **H100}
    sweep = {"agents": [1], "speculation": ["none", "mtp-2"]}
    result = small_plan(sweep=sweep, **question)
    (rival,) = result.advice[0].speculations
    assert "MTP 2 wins here if it yields over 1." in said(result)
    assert "tokens a step; published figures run from 2.2 to 3.0." in said(result)
    tie = small_plan(sweep=sweep | {"acceptance_length": rival.break_even_length}, **question)
    assert rival.change > 0.3 and tie.advice[0].speculations[0].change == pytest.approx(0, abs=0.03)


def test_the_map_by_context_is_stored_and_shown(small_plan):
    result = read_plan(small_plan(sweep={"agents": [1], "map": True}).folder)
    (strip,) = result.advice[0].mtp_map.by_context
    assert strip.cells[0].context == 2000 and strip.cells[-1].context < 32_000
    assert "Where MTP 1 wins, by context" in as_page(plan_document(result))


def test_context_ends_the_gain_on_flash_attention_2_and_not_on_hopper():
    def strip(card):
        load = Load(tasks="coding", limit=2)
        return map_by_context("qwen3.5-27b-int4", card, "mtp-2", load, contexts=[4000, 64_000], agents=1)[0]

    ampere, hopper = strip("a100-sxm"), strip("h100-sxm")
    assert [cell.verdict for cell in ampere.cells] == ["faster", "slower"] and 4000 < ampere.break_even_context < 64_000
    assert [cell.verdict for cell in hopper.cells] == ["faster", "faster"] and hopper.break_even_context is None
