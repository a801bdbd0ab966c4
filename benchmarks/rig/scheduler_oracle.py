#!/usr/bin/env python3
"""Run an agent workload through vLLM 0.32.0's own scheduler and prefix cache, set up as on CUDA, with no model.

Usage: scheduler_oracle.py MODEL_FOLDER_OR_CONFIG WORKLOAD.jsonl AGENTS -- VLLM_FLAGS...   (Python of cpu_vllm.sh)

Prints JSON: requests (in order of arrival), preemptions, iterations, and cpu_s for the loop alone.
Size the cache with --num-gpu-blocks-override or --kv-cache-memory-bytes. Prompts are built as in record.py.

Clock: iteration i is the i-th schedule() call, from 0, empty ones included. Batch i is settled (update_from_output)
right after call i or, with async scheduling, right after call i + 1. When that ends a request, its agent's next step,
or else the next unclaimed task, is added before the next call; requests that end together are followed up in batch
order. start_iteration is the first call that sees a request; first_token_iteration and end_iteration are the batches
that yield its first and last token. So a follow-up starts at end_iteration + 1, or + 2 with async scheduling.

Drafts: every decode step proposes all of them. Each request has a credit that starts at 0.5; verifying n drafts adds
the first n synthetic_acceptance_rates (in thousandths; none given means 0) and accepts and deducts the whole part.
"""

import gc
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_STREAM="ext://sys.stderr")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import vllm.config.vllm
from vllm import EngineArgs, SamplingParams
from vllm.config import CompilationConfig, VllmConfig
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import Platform, current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheSpec, MambaSpec
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

GENERATED = 0  # the one token the model writes; families have odd ids and tasks even ones
FLASH_ATTENTION = SimpleNamespace(get_supported_kernel_block_sizes=lambda: [16], customize_spec=lambda spec: spec)
PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser(usage=__doc__.splitlines()[2].removeprefix("Usage: ")))
PARSER.set_defaults(max_num_seqs=256, max_num_batched_tokens=2048)  # the server's, on a GPU under 70 GiB


def cuda_config(model: Path, flags: list[str]) -> VllmConfig:
    type(current_platform).check_and_update_config = lambda *_: None  # the CPU's changes block size and async mode
    vllm.config.vllm.HAS_TRITON = True  # selects the V2 model runner
    args = PARSER.parse_args(flags)
    if not (args.num_gpu_blocks_override or args.kv_cache_memory_bytes):
        sys.exit("Give --num-gpu-blocks-override or --kv-cache-memory-bytes.")
    if "synthetic_acceptance_rates" in (args.speculative_config or {}):
        args.speculative_config.setdefault("rejection_sample_method", "synthetic")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_bytes((model / "config.json" if model.is_dir() else model).read_bytes())
        vars(args).update(model=folder, skip_tokenizer_init=True, compilation_config=CompilationConfig(mode=0))
        return EngineArgs.from_cli_args(args).create_engine_config()


def layer_specs(config: VllmConfig) -> dict[str, KVCacheSpec]:
    """What each layer of the loaded model would ask of the cache; vLLM forms the groups from this."""
    model, cache, text = config.model_config, config.cache_config, config.model_config.hf_text_config
    kinds = list(getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers)
    method = config.speculative_config and config.speculative_config.method
    specs: dict[str, KVCacheSpec] = {}
    if model.is_hybrid:
        Platform._align_hybrid_block_size(config, FLASH_ATTENTION)
        network, _ = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)
        specs["linear_attention"] = MambaSpec(
            shapes=network.get_mamba_state_shape_from_config(config),
            block_size=cache.mamba_block_size,
            dtypes=network.get_mamba_state_dtype_from_config(config),
            page_size_padded=cache.mamba_page_size_padded,
            mamba_cache_mode=cache.mamba_cache_mode,
            num_speculative_blocks=config.num_speculative_tokens,
        )
    specs["full_attention"] = FullAttentionSpec(
        block_size=cache.block_size,
        num_kv_heads=model.get_num_kv_heads(config.parallel_config),
        head_size=model.get_head_size(),
        dtype=kv_cache_dtype_str_to_dtype(cache.cache_dtype, model),
    )
    if set(kinds) != set(specs) or model.get_sliding_window() or model.use_mla or method not in (None, "mtp", "ngram"):
        sys.exit("Only full attention and Qwen3.5-style hybrids are covered, with mtp, ngram or no speculation.")
    if method == "mtp":
        kinds += ["full_attention"] * getattr(text, "mtp_num_hidden_layers", 1)
    return {f"layers.{index}": specs[kind] for index, kind in enumerate(kinds)}


class NoModel:
    """Stands in for the executor under vLLM's real EngineCore, and answers every batch at once."""

    def __init__(self, config: VllmConfig) -> None:
        self.get_kv_cache_specs = lambda: [layer_specs(config)]
        self.get_supported_kv_cache_layouts = lambda: [["LBNHC", "LBHNC"]]
        self.determine_available_memory = lambda: [config.cache_config.kv_cache_memory_bytes or 0]
        self.set_kv_cache_layout = self.initialize_from_config = self.compile_or_warm_up_model = lambda *_: None
        rates = getattr(config.speculative_config, "synthetic_acceptance_rates", None) or []
        self.rates = [round(rate * 1000) for rate in rates]
        self.drafts = [-1] * config.num_speculative_tokens
        self.requests: dict[str, Request] = {}
        self.credits: dict[str, int] = {}
        self.batches = 0

    def execute_model(self, batch: SchedulerOutput, non_block: bool) -> SimpleNamespace:
        self.batches += 1
        names, tokens = list(batch.num_scheduled_tokens), []
        for name in names:
            earned = sum(self.rates[: len(batch.scheduled_spec_decode_tokens.get(name, ()))])
            accepted, self.credits[name] = divmod(self.credits.get(name, 500) + earned, 1000)
            tokens.append([] if self.requests[name].is_prefill_chunk else [GENERATED] * (1 + accepted))
        output = ModelRunnerOutput(names, {name: index for index, name in enumerate(names)}, tokens)
        self.future = SimpleNamespace(result=lambda: output)
        return self.future

    def sample_tokens(self, grammar: None, non_block: bool) -> SimpleNamespace:
        return self.future

    def take_draft_token_ids(self) -> DraftTokenIds:
        names = self.future.result().req_ids
        return DraftTokenIds(names, [list(self.drafts) for _ in names])


def agent_steps(queue: Iterator[tuple[int, dict]]) -> Iterator[tuple[int, int, list[int], int]]:
    for number, task in queue:
        prompt = [2 * task["family"] + 1] * task["prefix_tokens"]
        for index, step in enumerate(task["steps"]):
            prompt = prompt + [2 * number + 2] * step["new_tokens"]
            yield number, index, prompt, step["output_tokens"]
            prompt = prompt + [GENERATED] * step["output_tokens"]


def simulate(config: VllmConfig, tasks: list[dict], agents: int) -> dict:
    engine = EngineCore(config, NoModel, log_stats=False)
    model, longest = engine.model_executor, config.model_config.max_model_len
    queue, records, active = enumerate(tasks), [], {}

    def submit(agent: Iterator[tuple[int, int, list[int], int]]) -> None:
        if upcoming := next(agent, None):
            task, step, prompt, count = upcoming
            if len(prompt) + count > longest:
                sys.exit(f"Task {task}, step {step} is longer than --max-model-len.")
            name, params = f"{task}.{step}", SamplingParams(max_tokens=count, ignore_eos=True, temperature=0)
            records.append(
                {
                    "task": task,
                    "step": step,
                    "prompt_tokens": len(prompt),
                    "output_tokens": 0,
                    "cached_tokens": 0,
                    "start_iteration": model.batches,
                }
            )
            active[name] = agent, records[-1]
            model.requests[name] = Request(name, prompt, params, None, block_hasher=engine.request_block_hasher)
            engine.scheduler.add_request(model.requests[name])

    start, settled, last_token, preemptions, empty_steps = time.process_time(), -1, 0, 0, 0
    for _ in range(agents):
        submit(agent_steps(queue))
    while active:
        outputs, executed = engine.step_fn()
        engine.post_step(executed)
        settled += outputs is not None
        for output in outputs[0].outputs if outputs else ():
            agent, record = active[output.request_id]
            record["output_tokens"] += len(output.new_token_ids)
            last_token = settled
            if output.prefill_stats:
                record.update(cached_tokens=output.prefill_stats.num_cached_tokens, first_token_iteration=settled)
                record.update(host_tokens=output.prefill_stats.num_external_cached_tokens)
            if output.finished:
                record["end_iteration"] = settled
                preemptions += model.requests.pop(output.request_id).num_preemptions
                del active[output.request_id]
                submit(agent)
        empty_steps = 0 if executed else empty_steps + 1
        if settled - last_token > longest or empty_steps > 1000:
            sys.exit(f"The scheduler is stuck: no token since iteration {last_token}.")
    return {
        "requests": records,
        "preemptions": preemptions,
        "iterations": settled + 1,
        "cpu_s": round(time.process_time() - start, 3),
    }


if __name__ == "__main__":
    if len(sys.argv) < 5 or sys.argv[4] != "--" or not sys.argv[3].isdigit() or int(sys.argv[3]) < 1:
        sys.exit(__doc__)
    workload = [json.loads(line) for line in Path(sys.argv[2]).read_text().splitlines() if line.strip()]
    print(json.dumps(simulate(cuda_config(Path(sys.argv[1]), sys.argv[5:]), workload, int(sys.argv[3]))))
    gc.unfreeze()  # EngineCore froze the heap, which Triton would report as leaks at exit
