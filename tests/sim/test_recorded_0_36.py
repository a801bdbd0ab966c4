"""What a user does with a server of vLLM 0.36, on the logs and runs of real ones."""

import re
from collections import Counter

import pytest

from loadgen import Load, read_summary, simulate
from tests.places import RECORDINGS, ROOT

SERVERS = ["h100-0.36-fit/llama-8b-defaults", "h100-0.36-check-27b/27b-mtp-1-24gb", "h100-0.36-check/35b-40gb"]


@pytest.mark.parametrize("name", SERVERS)
def test_a_pasted_log_gives_the_release_and_the_exact_cache(name, tmp_path):
    log = (RECORDINGS / name / "startup.log").read_text(encoding="utf-8")
    logged = int(re.findall(r"GPU KV cache size: ([\d,]+)", log)[-1].replace(",", ""))
    load = Load(plain=True, limit=1)
    log = re.sub(r"models/[\w.-]+", str(RECORDINGS / name), log)
    summary = simulate(None, load, card="h100-sxm", vllm_flags=log, out=tmp_path / "run")
    assert (summary.vllm_version, summary.kv_cache_tokens) == ("0.36", logged)


@pytest.mark.parametrize("name", SERVERS)
def test_a_replay_has_the_runs_release_cache_and_reuse(name, tmp_path):
    (run,) = (RECORDINGS / name).glob("suite-*")
    real, simulated = read_summary(run), simulate(RECORDINGS / name, like=run, out=tmp_path / "run")
    assert (simulated.vllm_version, simulated.kv_cache_tokens) == ("0.36", real.kv_cache_tokens)
    assert simulated.match_unit == real.match_unit
    assert simulated.cached_fraction == pytest.approx(real.cached_fraction, abs=0.02)


def test_each_recorded_file_is_kept_once_and_its_links_lead_to_it():
    paths = [path for folder in (RECORDINGS, ROOT / "benchmarks/timing/runs") for path in folder.rglob("*")]
    copies = Counter(path.read_bytes() for path in paths if path.is_file() and not path.is_symlink())
    assert [content[:80] for content, count in copies.items() if content and count > 1] == []
    assert [path for path in paths if not path.exists()] == []
