"""Run many cases through scheduler_oracle.py in one process: a JSON case a line in, a JSON result a line out.

A case has `model` (a config.json), `flags`, `agents` and `tasks`. A task is a list of [prompt, output tokens], and a
prompt a list of [token id, how often]; the model only ever writes token 0. `groups` replaces the model's cache groups,
with a layer for each, and a copy to or from the host takes `chunk_steps` iterations for each chunk.
"""

import gc
import json
import sys
import tempfile
import traceback
from collections import deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import scheduler_oracle
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import OffloadingConnectorWorker
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_offload.base import TransferResult
from vllm.v1.outputs import KVConnectorOutput

PAGE_BYTES = 2**20
MODEL_LAYERS, TRAILING_DRAFTER = scheduler_oracle.layer_specs, kv_cache_utils._uses_trailing_mtp_layers


def agent_steps(queue):
    for number, steps in queue:
        for index, (stretches, output_tokens) in enumerate(steps):
            prompt = []
            for token, count in stretches:
                prompt += [token] * count
            yield number, index, prompt, output_tokens


def layer_specs(groups, config):
    """vLLM makes a group of each, since one kind has a single layer. A drafter's layer comes last."""
    if any("cached" in group for group in groups):
        config.cache_config.mamba_cache_mode = "align" if config.cache_config.enable_prefix_caching else "none"
    config.cache_config.block_size = min(group["block_size"] for group in groups)
    ordered = sorted(groups, key=lambda group: group["holds_drafter"])
    return {f"layers.{index}": layer_spec(group, config) for index, group in enumerate(ordered)}


def layer_spec(group, config):
    size = group["block_size"]
    if "cached" in group:
        return specs.MambaSpec(
            shapes=((PAGE_BYTES // 2,),),
            dtypes=(torch.bfloat16,),
            block_size=size if group["cached"] else config.model_config.max_model_len,
            mamba_cache_mode=config.cache_config.mamba_cache_mode,
            num_speculative_blocks=config.num_speculative_tokens,
            num_prefill_checkpoint_blocks=int(group["export_alignment"] is not None),
            prefill_checkpoint_alignment=group["export_alignment"],
        )
    shape = {"block_size": size, "num_kv_heads": 1, "head_size": PAGE_BYTES // 4 // size, "dtype": torch.bfloat16}
    if "window" in group:
        return specs.SlidingWindowSpec(sliding_window=group["window"], **shape)
    if "chunk" in group:
        return specs.ChunkedLocalAttentionSpec(attention_chunk_size=group["chunk"], **shape)
    return specs.FullAttentionSpec(**shape)


class Links:
    """Stands in for the CUDA streams under vLLM's connector. A copy starts once the GPU is done, and takes its time."""

    def __init__(self, chunk_steps):
        self.chunk_steps, self.now, self.queues = chunk_steps, 0, (deque(), deque())

    def submit_store(self, job, _, host):
        return self.submit(self.queues[0], job, host, self.now)

    def submit_load(self, job, host, _):
        return self.submit(self.queues[1], job, host, self.now + 1)

    def submit(self, queue, job, host, gpu_done):
        start = max(gpu_done, queue[-1][0] if queue else 0)
        queue.append((start + len(host.block_ids) * self.chunk_steps, job))
        return True

    def wait(self, jobs):
        pass

    def get_finished(self):
        for queue in self.queues:
            while queue and queue[0][0] <= self.now:
                yield TransferResult(job_id=queue.popleft()[1], success=True)


class NoModelWithConnector(scheduler_oracle.NoModel):
    chunk_steps = 0.0

    def __init__(self, config):
        super().__init__(config)
        self.init_kv_output_aggregator = self.get_kv_connector_handshake_metadata = lambda *_: None
        self.connector = OffloadingConnectorWorker(SimpleNamespace(replicated_layout=False), config, None)
        self.connector.worker = Links(self.chunk_steps)

    def execute_model(self, batch, non_block):
        self.connector.worker.now = self.batches
        future = super().execute_model(batch, non_block)
        if jobs := batch.kv_connector_metadata:
            jobs.jobs_to_flush = None
            self.connector.start_kv_transfers(jobs)
            self.connector.prepare_store_kv(jobs)
            _, loaded = self.connector.get_finished(batch.finished_req_ids)
            done = self.connector.build_connector_worker_meta()
            future.result().kv_connector_output = KVConnectorOutput(
                finished_recving=loaded, kv_connector_worker_meta=done
            )
        return future


class EndedInOrder(dict):
    """vLLM keeps the requests that ended in a set, whose order, and so the host tier's, changes from run to run."""

    def add(self, name):
        self[name] = None


def free_request(scheduler, request, free=Scheduler._free_request):
    scheduler.finished_req_ids = scheduler.finished_req_ids or EndedInOrder()
    return free(scheduler, request)


def run(case):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case["model"]))
        config = scheduler_oracle.cuda_config(Path(folder), case["flags"])
    groups, NoModelWithConnector.chunk_steps = case["groups"], case["chunk_steps"]
    scheduler_oracle.layer_specs = partial(layer_specs, groups) if groups else MODEL_LAYERS
    is_marked = not groups or any(group["holds_drafter"] for group in groups)  # as with MTP, and not with EAGLE
    kv_cache_utils._uses_trailing_mtp_layers = TRAILING_DRAFTER if is_marked else lambda _: False
    try:
        return scheduler_oracle.simulate(config, case["tasks"], case["agents"])
    except SystemExit as stop:
        if "stuck" not in str(stop):
            raise
        return {"stuck": True}
    except AssertionError:  # one of vLLM's own
        traceback.print_exc(limit=-1)
        return {"crashed": True}


if __name__ == "__main__":
    scheduler_oracle.agent_steps, scheduler_oracle.NoModel = agent_steps, NoModelWithConnector
    Scheduler._free_request = free_request
    for number, line in enumerate(sys.stdin, 1):
        print(json.dumps(run(json.loads(line))), flush=True)
        if number % 50 == 0:
            gc.unfreeze()  # each EngineCore freezes the heap; collecting all of it takes seconds
    gc.unfreeze()
