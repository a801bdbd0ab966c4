"""Real vLLM on the CPU: one server against itself, n-gram speculation against none, and another model.

A recording takes 3 to 7 minutes on two cores. LOSSLESS_FOLDER keeps them, and uses those that it holds.
"""

import json
import os
from pathlib import Path

import pytest

from loadgen import compare_lossless, record_lossless
from loadgen.lossless.compare import LEAST_PROMPTS
from tests.real_vllm import SMALL_MODEL, cpu_vllm

pytestmark = pytest.mark.vllm

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
SERVERS = {
    "baseline": (SMALL_MODEL, []),
    "again": (SMALL_MODEL, []),
    "ngram": (SMALL_MODEL, ["--speculative-config", json.dumps(NGRAM)]),
    "other_model": ("HuggingFaceTB/SmolLM2-360M-Instruct", []),
}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Each from a server of its own. In bfloat16, as on a GPU, batching tips near-ties."""
    folder = Path(os.environ.get("LOSSLESS_FOLDER") or tmp_path_factory.mktemp("recordings"))

    def recording(name):
        if not (folder / name).exists():
            model, flags = SERVERS[name]
            with cpu_vllm("--dtype", "bfloat16", *flags, model=model) as url:
                record_lossless(url, folder / name, limit=LEAST_PROMPTS)
        return folder / name

    return recording


def assert_healthy(comparison):
    assert (comparison.verdict, comparison.findings) == ("equivalent", [])
    exercised = "\n".join(comparison.exercised)
    for condition in ("up to 8 running at once", "cached prefixes, alone", "cached prefixes, under load", "513 tokens"):
        assert condition in exercised


def test_a_server_against_itself(recording):
    comparison = compare_lossless(recording("baseline"), recording("again"))
    assert_healthy(comparison)
    assert "speculation: the candidate drafted no tokens" in comparison.not_exercised


def test_ngram_against_no_speculation(recording):
    comparison = compare_lossless(recording("baseline"), recording("ngram"), floor=recording("again"))
    assert_healthy(comparison)
    assert comparison.exercised[0].startswith("speculation")
    assert comparison.parts[0].candidate.acceptance_rate > 0


def test_another_model(recording):
    comparison = compare_lossless(recording("baseline"), recording("other_model"), floor=recording("again"))
    assert comparison.verdict == "not_equivalent"
    assert "logprob_swing" in {finding.kind for finding in comparison.findings}
