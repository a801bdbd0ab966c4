import json

import pytest
from typer.testing import CliRunner

from loadgen import Load, simulate
from loadgen.cli.main import app
from tests.workload.traces.samples import write
from tests.workload.traces.test_misses import clock, log


def test_a_mended_log_is_as_fast_as_the_same_log_without_the_fault(tmp_path):
    config = tmp_path / "config.json"
    sizes = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    config.write_text(
        json.dumps(sizes | {"vocab_size": 32_000, "intermediate_size": 14_336, "max_position_embeddings": 16_384})
    )
    faulty = write(tmp_path, log(clock, size=400), "faulty.jsonl")
    clean = write(tmp_path, log(lambda request, number: clock(request, 0), size=400), "clean.jsonl")
    flags = ["--max-model-len", "16384"]
    command = ["inspect", str(faulty), "--json", "--model", str(config), "--card", "rtx-4090", "--", *flags]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    (cure,) = json.loads(result.stdout)["cures"]
    truth = simulate(config, Load(trace=clean, agents=2), card="rtx-4090", vllm_flags=flags, out=tmp_path / "run")
    assert (cure["cause"], cure["agents"]) == ("system_changed", 2)
    assert cure["tasks_per_hour"] < 0.97 * truth.tasks_per_hour
    assert cure["mended_tasks_per_hour"] == pytest.approx(truth.tasks_per_hour, rel=0.01)
