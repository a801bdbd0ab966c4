import json

import pytest

from benchmarks import offload as recorded
from benchmarks.scheduler_exact import CreditVerifier
from loadgen.core.errors import InputError
from loadgen.core.shape import Segment
from loadgen.core.vllm import counters
from loadgen.core.vllm.flags import Flags
from loadgen.sim.engine.config import EngineConfig, HostTier
from loadgen.sim.engine.engine import Engine
from loadgen.sim.sizing.offload import host_tier

LLAMA_BLOCK = 2 * 2**20  # 32 layers of 16 tokens


class TenMilliseconds:
    idle_watts = 0.0
    holds_until = 0
    waits_for_longest_from = float("inf")

    def price(self, batch, backlog_s):
        return 0.0, 0.01 * bool(batch.decode_requests or batch.prefill_requests), 0.0


def tier(*words, gpus=1, shared=False):
    engine, flags = EngineConfig(blocks=1000, max_model_len=4096), Flags.parse(words)
    return host_tier(flags, engine, block_bytes=LLAMA_BLOCK, gpus=gpus, shared_by_gpus=shared, link_gb_s=50, layers=32)


def connector(name="OffloadingConnector", role="kv_both", **extra):
    return "--kv-transfer-config", json.dumps(
        {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}
    )


def test_the_size_is_in_gib_and_for_all_gpus_together():
    assert tier("--kv-offloading-size", "16").chunks == tier(*connector(cpu_bytes_to_use=16 * 2**30)).chunks == 8192
    assert tier("--kv-offloading-size", "16", gpus=4).chunks == 2048
    assert tier("--kv-offloading-size", "16", gpus=4, shared=True).chunks == 8192
    assert tier(*connector(cpu_bytes_to_use=2**30, block_size=64)).chunks == 128
    assert tier() is None


def test_lmcache_has_its_own_size_for_each_gpu_and_chunks_of_256_tokens():
    default = tier(*connector("LMCacheConnectorV1"), gpus=4)
    assert (default.chunks, default.chunk_blocks) == (160, 16)
    assert tier("LMCACHE_MAX_LOCAL_CPU_SIZE=50", *connector("LMCacheConnectorV1")).chunks == 1600


@pytest.mark.parametrize(
    ("words", "way_out"),
    [
        (("--kv-offloading-size", "0"), "leave its flags out"),
        (("--kv-offloading-size", "16GB"), "in GiB"),
        (("--kv-offloading-size", "0.001"), "such as --kv-offloading-size 4"),
        (connector(), "needs a size"),
        (connector(cpu_bytes_to_use=2**30, block_size=20), "multiple of 16"),
        (connector(cpu_bytes_to_use=2**30, eviction_policy="arc"), "eviction_policy"),
        (connector("NixlConnector"), "Separate prefill and decode"),
        (connector("LMCacheConnectorV1", "kv_producer"), "Separate prefill and decode"),
        (connector("LMCacheMPConnector"), "--kv-offloading-backend lmcache"),
    ],
)
def test_what_cannot_be_simulated_is_refused_with_the_way_out(words, way_out):
    with pytest.raises(InputError, match=way_out):
        tier(*words)


def test_an_evicted_prompt_comes_back_at_the_speed_of_the_link():
    config = EngineConfig(blocks=102, max_model_len=1610, host=HostTier(chunks=1000, chunk_s=0.01))
    engine = Engine(config, TenMilliseconds(), lambda _: CreditVerifier(()))
    for text in "aba":
        request = engine.add((Segment(text, 1601),), Segment("reply", 2))
        while engine.busy:
            until_s = engine.now_s + 0.1
            engine.step(until_s)
            assert engine.now_s < until_s + 0.011
    assert (request.cached_tokens, request.host_tokens) == (1600, 1600)
    assert request.first_token_s - request.arrival_s == pytest.approx(100 * 0.01 + 0.01, abs=0.005)
    assert engine.counters()[counters.labelled(counters.CACHED_BY_SOURCE, source="host")] == 1600


@pytest.mark.parametrize(
    "run", ["27b-small-cache-mtp-1-offload/suite-4-agents", "gemma3-12b-small-cache/medium-6-agents"]
)
def test_reuse_is_within_three_points_of_a_real_servers(run):
    measured, simulated = recorded.both(recorded.HERE / "recordings/h100-mtp" / run)
    for key in ("cached_fraction", "host_cached_fraction"):
        assert (simulated[key] or 0) == pytest.approx(measured[key] or 0, abs=0.03)
