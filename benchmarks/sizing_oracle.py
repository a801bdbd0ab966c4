"""vLLM's own KV cache for each line of standard input, as on an H100. benchmarks/sizing_exact.py runs it.

Usage: VLLM_PYTHON benchmarks/sizing_oracle.py MODELS_FOLDER

The folder's truth.py lets vLLM's CPU wheel build CUDA models without weights. This adds pipelines and EAGLE heads.
"""

import json
import shlex
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

sys.dont_write_bytecode = True
sys.path.insert(0, sys.argv[1])
import truth  # noqa: E402  # isort: split
from transformers import AutoConfig  # noqa: E402
from truth import parallel_state, torch  # noqa: E402
from vllm.transformers_utils.configs.minimax_m3 import MiniMaxM3TextConfig  # noqa: E402
from vllm.v1.engine import core  # noqa: E402

AutoConfig.register("minimax_m3_text", MiniMaxM3TextConfig)  # to build it without its vision tower
truth.H100.device_count = classmethod(lambda cls: 64)
torch.Tensor.item = lambda tensor: 1.0 if tensor.is_meta else tensor.flatten().tolist()[0]  # Gemma 3n asks for one


def build_stage(config, rank):
    stages, draft = config.parallel_config.pipeline_parallel_size, config.speculative_config
    last = rank == stages - 1
    parallel_state._PP = MagicMock(world_size=stages, rank_in_group=rank, is_first_rank=not rank, is_last_rank=last)
    config.compilation_config.static_forward_context.clear()
    with truth.set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), truth.OnMeta():
        truth.initialize_model(config)
        if last and draft and draft.use_eagle():
            truth.initialize_model(config, model_config=draft.draft_model_config)
    truth.H100.update_block_size_for_backend(config)
    return truth.get_kv_cache_spec(config)


def size_cache(folder, flags):
    args = truth.PARSER.parse_args(shlex.split(flags))
    vars(args).update(model=folder, skip_tokenizer_init=True, compilation_config=truth.CompilationConfig(mode=0))
    config = truth.EngineArgs.from_cli_args(args).create_engine_config(truth.UsageContext.OPENAI_API_SERVER)
    config.quant_config, cache, parallel = None, config.cache_config, config.parallel_config
    parallel_state._TP = parallel_state._EP = truth.group(parallel.tensor_parallel_size)
    parallel_state._DP = parallel_state._DCP = parallel_state._PCP = truth.group(1)
    with truth.set_current_vllm_config(config):
        specs = [build_stage(config, rank) for rank in range(parallel.pipeline_parallel_size)]
        layouts = truth.WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
        executor = MagicMock(
            get_kv_cache_specs=lambda: specs,
            get_supported_kv_cache_layouts=lambda: [layouts],
            determine_available_memory=lambda: [cache.kv_cache_memory_bytes] * len(specs),
        )
        made = core.EngineCore._initialize_kv_caches(MagicMock(model_executor=executor), config)
    caching = cache.enable_prefix_caching  # without it, a state's block is as long as the context
    return {
        "tokens": cache.kv_cache_size_tokens,
        "blocks": made.num_blocks,
        "block_sizes": [group.kv_cache_spec.block_size if caching else 0 for group in made.kv_cache_groups],
        "match_unit": caching and made.cache_hit_alignment_tokens,
    }


for line in sys.stdin:
    try:
        answer = size_cache(*json.loads(line))
    except Exception as error:  # vLLM refuses with errors of every kind
        answer = {"refused": " ".join(repr(error).split())[:300]}
    print("ANSWER", json.dumps(answer), flush=True)
