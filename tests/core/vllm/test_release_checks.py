import pytest

from loadgen.core.vllm.flags import Flags, foreign_flags
from loadgen.core.vllm.releases.release import RELEASES


def foreign(line, version):
    return dict(foreign_flags(Flags.parse(line), RELEASES[version]))


@pytest.mark.parametrize(
    ("line", "version", "name", "history", "cure"),
    [
        ("--mamba-cache-mode align", "0.36", "mamba-cache-mode", "went in 0.35", "0.32"),
        ("--cache-aware-admission-window 8", "0.32", "cache-aware-admission-window", "came in 0.34", "0.34"),
        (
            "-sc.disable_eagle_block_drop true",
            "0.36",
            "speculative-config.disable_eagle_block_drop",
            "went in 0.35",
            "0.32",
        ),
        (
            "-sc.disable_lookahead_block_hashes true",
            "0.35",
            "speculative-config.disable_lookahead_block_hashes",
            "went in 0.35",
            "0.33",
        ),
        ("--spec-method medusa", "0.36", "spec-method", "went in 0.33", "0.32"),
        (
            "-sc.rejection_sample_method fly",
            "0.32",
            "speculative-config.rejection_sample_method",
            "came in 0.33",
            "0.33",
        ),
        ("--mamba-ssm-cache-dtype int8", "0.35", "mamba-ssm-cache-dtype", "came in 0.36", "0.36"),
        (
            "-cc.max_prefill_cudagraph_capture_tokens 64",
            "0.33",
            "compilation-config.max_prefill_cudagraph_capture_tokens",
            "came in 0.34",
            "0.34",
        ),
        ("VLLM_USE_V2_MODEL_RUNNER=0 vllm serve", "0.36", "VLLM_USE_V2_MODEL_RUNNER", "went in 0.34", "0.32"),
    ],
)
def test_what_another_release_takes_is_named_with_a_release_that_does(line, version, name, history, cure):
    (found, sentence), *others = foreign(line, version).items()
    assert (found, others) == (name, [])
    assert sentence.startswith(f"vLLM {version} does not take ")
    assert sentence.endswith(f"which {history}. Leave it out, or give --vllm-version {cure}.")
    assert not foreign(line, cure)


@pytest.mark.parametrize("version", RELEASES)
def test_what_all_releases_take_or_none_does_is_left_to_others(version):
    line = "VLLM_USE_V2_MODEL_RUNNER=1 vllm serve --kv-cache-dtype fp8 --spec-method mtp --swap-space 4 -ac '{'"
    assert not foreign(line, version)
