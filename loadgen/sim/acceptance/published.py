"""Published acceptance lengths, by the method's family. They were measured by others, and come from github.com:

Qwen3.8-27B, Gemma-4-31B   cadamcat/dual-radeon-vllm, benchmarks/cuda-a100/campaign-2026-08-29 at 321cdec
Qwen3.8-27B                lichen9240-creator/qwen27b-spec-decode-2x5090
Qwen3.5-4B                 Yuchi017/qwen35-spec-decode
Qwen3.5-397B, GLM-5.2, DeepSeek-V4-Pro, Kimi
                           SemiAnalysisAI/InferenceX, golden_al_distribution at 843c625
Llama-3.1-8B               vllm-project/vllm/issues/20780
Qwen3-8B                   vllm-project/speculators/pull/684
GLM-5.3-Flash              MiaAI-Lab/GLM-5.3-Flash-EXL3-2x-DGX-Sparks/issues/73, by klement
Qwen3.5-35B-A3B            z-lab/dflash/issues/118, by luolun
the bounds of lookups      vllm-project/vllm/pull/24852, by zixi-qi, and pull/24344, by ekagra-ranjan
"""

from functools import cache
from statistics import median
from typing import NamedTuple

from loadgen.core.vllm.draft_rates import extend_rates, length_of, rates_for

Series = dict[int, float]  # of one model on one kind of text: tokens a step, by the number of drafts

_MTP: tuple[Series, ...] = (
    *({3: 2.5}, {3: 2.8}, {3: 3.2}, {3: 3.5}, {3: 3.9}),  # Qwen3.8-27B: prose twice, papers, maths, code
    {5: 3.94},  # Qwen3.5-4B
    {1: 1.93, 2: 2.73, 3: 3.39, 5: 4.41},  # Qwen3.5-397B
    {1: 1.84, 3: 2.99, 5: 3.61},  # GLM-5.2
    {1: 1.79, 3: 2.49, 5: 2.55},  # DeepSeek-V4-Pro
)
_GEMMA_MTP: tuple[Series, ...] = ({3: 2.3}, {3: 1.9})  # Gemma-4-31B on prose, short and at 32k
_EAGLE: tuple[Series, ...] = (
    {1: 1.83, 3: 2.88, 5: 3.46},  # Kimi-K2.5
    {2: 2.36, 3: 2.79, 7: 3.54},  # Llama-3.1-8B
    *({3: 2.30}, {3: 1.69}, {3: 1.09}),  # Qwen3-8B on documents of 2k, 8k and 16k; the depth is assumed
)
_DFLASH: tuple[Series, ...] = (
    *({6: 4.1}, {6: 5.3}, {6: 6.9}),  # Qwen3.8-27B: papers, maths, code
    {7: 2.89},  # GLM-5.3-Flash in an agent's loop
    {4: 2.5, 16: 2.5},  # Qwen3.5-35B-A3B
)
_DSPARK: tuple[Series, ...] = ({4: 3.5}, {4: 4.0}, {4: 4.9}, {3: 2.87, 7: 3.78})  # Qwen3.8-27B as above; Kimi-K3
_LOOKUP_BOUNDS: tuple[Series, ...] = ({1: 1.08}, {5: 2.96})  # suffix on MT-Bench; n-gram on edits of code
_NGRAM: tuple[Series, ...] = ({3: 1.33},)  # worked out from the text of Sierra's tau-bench airline conversations
_SUFFIX: tuple[Series, ...] = ({4: 1.8},)  # Qwen3.8-27B on mixed prompts


class Lengths(NamedTuple):
    lowest: float
    usual: float
    highest: float


class _Evidence(NamedTuple):
    series: tuple[Series, ...]  # their median is taken
    bounds: tuple[Series, ...] = ()  # of related methods, which widen a range that too few figures would leave narrow


_EVIDENCE = {
    "mtp": _Evidence(_MTP),
    "gemma_mtp": _Evidence((*_GEMMA_MTP, *_MTP)),
    "eagle": _Evidence(_EAGLE),
    "eagle3": _Evidence(_EAGLE),
    "dflash": _Evidence(_DFLASH),
    "dspark": _Evidence(_DSPARK, _DFLASH),
    "ngram": _Evidence(_NGRAM, _LOOKUP_BOUNDS),
    "suffix": _Evidence(_SUFFIX, _LOOKUP_BOUNDS),
}
_WITHOUT_FIGURES = _Evidence((*_MTP, *_EAGLE))


@cache
def published_lengths(family: str, drafts: int) -> Lengths:
    evidence = _EVIDENCE.get(family, _WITHOUT_FIGURES)
    own, others = ([_carried(series, drafts) for series in group] for group in evidence)
    return Lengths(*(round(length, 2) for length in (min(own + others), median(own), max(own + others))))


def _carried(series: Series, drafts: int) -> float:
    """From the nearest depth that was published."""
    depth = min(series, key=lambda depth: (abs(depth - drafts), -depth))
    return length_of(extend_rates(rates_for(series[depth], depth), drafts))
