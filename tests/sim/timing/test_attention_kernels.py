"""The choices are those that vLLM made in benchmarks/attention_exact.py, and the times were measured on an H100."""

import pytest

from benchmarks.timing.attention_fit import FITTED_HEADS, read_calls
from loadgen import InputError, Load, simulate
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.sim.engine.batch import Batch
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.server import draft_server
from loadgen.sim.timing.cost import StepCost
from loadgen.sim.timing.defaults import default_terms
from tests.sim.fleet import toy_costs

HYBRID, FP8, MTP = "qwen3.5-27b-int4", "--kv-cache-dtype fp8", "-sc.method mtp -sc.num_speculative_tokens 2"


def server(card, flags="", model=HYBRID, version="0.36"):
    return draft_server(load_model(model), CARDS[card], Flags.parse(flags), RELEASES[version])


def attention_s(batch, *args, **kwargs):
    sized = server(*args, **kwargs)
    return StepCost(sized, default_terms(sized.card)).times(batch).attention_s


@pytest.mark.parametrize(
    ("model", "card", "flags", "version", "backend", "flash_version"),
    [
        (HYBRID, "rtx-3090", "", "0.36", "FLASH_ATTN", 2),
        (HYBRID, "rtx-5090", "", "0.36", "FLASH_ATTN", 2),
        (HYBRID, "rtx-4090", FP8, "0.36", "FLASHINFER", None),
        (HYBRID, "h100-sxm", "", "0.36", "FLASH_ATTN", 3),
        (HYBRID, "h100-sxm", FP8, "0.36", "FLASH_ATTN", 4),
        (HYBRID, "h100-sxm", "-ac.flash_attn_version 2", "0.36", "FLASH_ATTN", 2),
        (HYBRID, "b200", "", "0.32", "FLASHINFER", None),
        (HYBRID, "rtx-4090", "--attention-backend TRITON_ATTN", "0.32", "TRITON_ATTN", None),
        ("gpt-oss-20b", "rtx-4090", "", "0.36", "TRITON_ATTN", None),
    ],
)
def test_the_backend_is_vllms_choice(model, card, flags, version, backend, flash_version):
    assert server(card, flags, model, version).kernel[:2] == (backend, flash_version)


def test_a_backend_that_cannot_read_the_cache_is_refused():
    flags = f"--attention-backend FLASH_ATTN {FP8} --max-model-len 4096"
    with pytest.raises(InputError, match="FlashAttention 2 reads no fp8 cache"):
        simulate("qwen3-8b", Load(plain=True, limit=1), card="rtx-4090", vllm_flags=flags.split())


def test_drafts_cost_flashinfer_its_full_graphs_on_ada_until_it_could_verify_in_them():
    modes = [server("rtx-4090", f"{FP8} {MTP}", version=version).graphs.mode for version in ("0.32", "0.36")]
    assert modes == ["PIECEWISE", "FULL_AND_PIECEWISE"]


@pytest.mark.parametrize("fitted", [True, False], ids=["fitted to", "not fitted to"])
def test_the_cycles_match_the_measured_calls_of_head_shapes_that_they_were(fitted):
    calls = [call for call in read_calls() if (call.layer.heads in FITTED_HEADS) == fitted]
    misses = sorted(abs(call.modelled_s() / call.seconds - 1) for call in calls)
    assert misses[len(misses) // 2] < 0.1 and misses[len(misses) * 9 // 10] < 0.5


def test_verifying_a_long_context_is_dear_only_where_the_kernel_does_not_split_it():
    verify, calls = Batch(1, 3, 32_000), 17
    assert attention_s(verify, "h100-sxm", f"{MTP} -ac.flash_attn_version 2") == pytest.approx(calls * 1.1e-3, rel=0.1)
    assert attention_s(verify, "h100-sxm", MTP) < calls * 0.12e-3
    triton = [
        attention_s(verify, "rtx-3090", f"{MTP} --attention-backend TRITON_ATTN", version=version)
        for version in ("0.32", "0.36")
    ]
    assert triton[0] > 4 * triton[1]


@pytest.mark.parametrize(("flags", "least", "most"), [("-ac.flash_attn_version 2", 1.25, 2), ("", 0.9, 1.1)])
def test_flashattention_2_waits_for_the_longest_context_of_a_step(flags, least, most):
    sized = server("h100-sxm", f"{MTP} {flags}")

    def decode_s(*prompts):
        tasks = [toy_costs.task(number, prompt, output=2000) for number, prompt in enumerate(prompts)]
        run, _ = toy_costs.simulate(tasks, sized.engine, StepCost(sized, default_terms(sized.card)), agents=2)
        return min(step.latency_s - step.ttft_s for step in run.steps)

    assert least < decode_s(2_000, 62_000) / decode_s(32_000, 32_000) < most
