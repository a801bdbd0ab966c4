"""The names and phrases that the parts of a plan's document share."""

import shlex

from loadgen.analysis.run.summary import LATENCIES
from loadgen.core.vllm.draft_methods import method_named
from loadgen.core.vllm.flags import Flags
from loadgen.planning.options import Goals
from loadgen.planning.results import AS_SERVED, Choice, Gain, Plan
from loadgen.report.speculation import method_label
from loadgen.report.units import UNKNOWN, counted, joined, number, seconds

TIE = 0.005  # a smaller change rounds to 0%

_DEEDS = {
    "attention-backend": "use the {} attention backend",
    "cache-aware-admission-window": "admit cached requests first",
    "data-parallel-size": "run {} engines",
    "enable-expert-parallel": "spread the experts over the GPUs",
    "enable-mamba-shared-prefix-checkpoint": "keep a state for the shared prefix",
    "kv-cache-dtype": "keep the KV cache in {}",
    "kv-offloading-size": "offload the KV cache to {} GiB of host memory",
    "mamba-ssm-cache-dtype": "keep the recurrent states in {}",
    "max-model-len": "limit the context to {} tokens",
    "max-num-batched-tokens": "batch at most {} tokens a step",
    "max-num-seqs": "run at most {} requests at once",
    "prefix-cache-retention-interval": "keep every cached state",
    "prefix-match-unit": "match prefixes in units of {} tokens",
    "tensor-parallel-size": "give each server {} GPUs",
    "use-replayssm": "turn on ReplaySSM",
}


def deeds(gains: list[Gain]) -> list[str]:
    """What the flags do, as things to do."""
    flags = Flags.parse([word for gain in gains for word in gain.flags])
    found = ["turn off speculation" for gain in gains if "--speculative-config" in gain.drops]
    for name in flags.values:
        value = flags.text(name) or ""
        if name == "speculative-config" and (drafts := flags.json(name)):
            method = method_named(drafts.get("method"))
            label = method.label if method else "speculation"
            found.append(f"turn on {label} with {counted(drafts.get('num_speculative_tokens', 1), 'draft')}")
        else:
            found.append(_DEEDS.get(name, f"set --{name}").format(f"{int(value):,}" if value.isdecimal() else value))
    return found


def typed(gain: Gain) -> str:
    added = [f"`{shlex.join(gain.flags)}`"] if gain.flags else []
    return ", ".join([*added, *(f"without `{flag}`" for flag in gain.drops)])


def setting_label(plan: Plan, choice: Choice) -> str:
    """Its speculation, and whatever else sets it apart among the rows."""
    dtypes, gpus = ({getattr(row, name) for row in plan.rows} for name in ("kv_cache_dtype", "tensor_parallel_size"))
    dtype = f"{'default' if choice.kv_cache_dtype == 'auto' else choice.kv_cache_dtype} KV cache"
    others = [dtype] * (dtypes != {choice.kv_cache_dtype})
    others += [counted(choice.tensor_parallel_size, "GPU")] * (gpus | {choice.tensor_parallel_size} != {1})
    label = "the server's own settings" if choice.speculation == AS_SERVED else method_label(choice.speculation)
    return f"{label} ({', '.join(others)})" if others else label


def load_phrase(plan: Plan, count: int) -> str:
    return people(count) if plan.goals.users else counted(count, "agent")


def people(count: int) -> str:
    return "1 person" if count == 1 else f"{count:,} people"


def signed(change: float | None) -> str:
    if change is None:
        return UNKNOWN
    return "0%" if abs(change) < TIE else f"{change:+.0%}".replace("-", "−")


def judged(change: float | None, verdict: str | None) -> str:
    """In brackets where it is within the simulator's error."""
    return f"({signed(change)})" if verdict == "inconclusive" else signed(change)


def money(value: float | None) -> str:
    """Small amounts keep two figures."""
    return UNKNOWN if value is None else f"{value:,.2f}" if value >= 0.1 or not value else f"{value:.2g}"


def about(value: float | None) -> str:
    """To three figures, since no rate or bill here is known better."""
    return UNKNOWN if value is None else number(float(f"{value:.3g}")).removesuffix(".0")


def span(ends: tuple[float, float]) -> str:
    return " to ".join(dict.fromkeys(f"{end:,}" if isinstance(end, int) else about(end) for end in ends))


def limits_phrase(goals: Goals) -> str:
    limits = (f"{LATENCIES[name]} within {seconds(limit)}" for name, limit in goals.limits.items())
    return f"{joined(list(limits))} at p95"


def short(tokens: float) -> str:
    return f"{tokens / 1e6:.3g}M" if tokens >= 10**6 else f"{tokens / 1000:.3g}k"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
