"""Flags that change a real server's results and not the simulator's. All others are modelled or do not matter."""

from collections.abc import Iterator

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import speculative_config

# Each flag that would make the result wrong, with the value at which it does nothing.
_REFUSED = {
    "pipeline-parallel-size": "1",
    "data-parallel-size": "1",
    "decode-context-parallel-size": "1",
    "prefill-context-parallel-size": "1",
    "cpu-offload-gb": "0",
    "offload-group-size": "0",
    "kv-offloading-size": "0",
    "kv-transfer-config": "",
    "diffusion-config": "",
    "scheduler-cls": "",
    "disable-hybrid-kv-cache-manager": "",
    "use-replayssm": "",
    "mm-encoder-only": "",
}
_IGNORED = {
    "memory": """enable-lora lora-modules kv-cache-dtype-skip-layers quantization-config mamba-block-size
        hf-config-path revision model-class-overrides engram-config""",
    "scheduling": """scheduling-policy prefill-schedule-interval max-num-queued-reqs max-num-queued-tokens
        kv-sharing-fast-prefill""",
    "speed": """attention-backend attention-config mamba-backend moe-backend linear-backend kernel-config model-impl
        enable-expert-parallel enable-eplb enable-dbo disable-custom-all-reduce nnodes logits-processors""",
}
_DEFAULTS = ("auto", "fcfs", "main", "1")
_IGNORED_DRAFT_KEYS = (
    "parallel_drafting",
    "num_speculative_tokens_per_batch_size",
    "enable_adaptive_verification",
    "enforce_eager",
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
)


def refuse_unmodelled(flags: Flags) -> None:
    for name, inert in _REFUSED.items():
        if _is_set(flags, name, (inert, f"{inert}.0")):
            advice = "Simulate one engine with its share of the agents" if name.startswith("data") else "Leave it out"
            raise InputError(f"--{name} is not modelled, and would change the result. {advice}, or use `loadgen run`.")


def flag_warnings(flags: Flags) -> Iterator[str]:
    yield from flags.unknown()
    for effect, names in _IGNORED.items():
        for name in names.split():
            if _is_set(flags, name, _DEFAULTS):
                yield f"--{name} is not modelled, and is ignored: it may change a real server's {effect}."
    for key in filter((speculative_config(flags) or {}).get, _IGNORED_DRAFT_KEYS):
        yield f"{key} in --speculative-config is not modelled, and is ignored."


def _is_set(flags: Flags, name: str, inert: tuple[str, ...]) -> bool:
    return flags.values.get(name) is True or flags.text(name) not in (None, *inert)
