import json
import subprocess
import sys

import pytest

from loadgen import InputError, Load, inspect_trace, simulate
from loadgen.workload.sources import make_workload
from loadgen.workload.traces.inspection import KvNeed, Sizes
from loadgen.workload.traces.tasks import prefix_tree
from tests.workload.traces.samples import RECORDS, mooncake, shapes, warned, write


def test_the_figures_of_a_small_trace(tmp_path):
    found = inspect_trace(write(tmp_path, RECORDS["kv-cache-tester"]), agents=[1, 3], block_size=100)
    assert (found.prompt_tokens, found.output_tokens, found.token_counts) == (1700, 12, "recorded")
    assert (found.cut_steps, found.growth_per_step, found.delay_s) == (1, Sizes(300, 300, 300), 0.3)
    assert found.best_cached_fraction == (300 + 200) / 1700
    assert [(need.peak, need.scaled) for need in found.kv_tokens] == [(704, False), (3 * 704, True)]
    assert 500 < found.kv_tokens[0].typical < 640


@pytest.mark.parametrize(("remembered", "blocks_found", "warns"), [(1000, 23, False), (8, 21, True)])
def test_only_a_prefix_long_unused_is_forgotten(tmp_path, monkeypatch, remembered, blocks_found, warns):
    monkeypatch.setattr(prefix_tree, "MOST_PREFIXES", remembered)
    rare, common = [5, 6], [[7, 100 + number] for number in range(22)]
    records = [mooncake(0, 512 * len(ids) + 1, [*ids, 1000 + n]) for n, ids in enumerate([[1], rare, *common, rare])]
    found = inspect_trace(write(tmp_path, records), agents=[1])
    assert found.best_cached_fraction == 512 * blocks_found / found.prompt_tokens
    assert warned(found, "distinct prefixes") == warns


def test_what_agents_share_is_held_once_and_the_peak_is_not_fooled_by_copies(tmp_path):
    records = [mooncake(0, 2048, [0, 1, 2, 3])] * 2 + [mooncake(0, 1024, [0, 9])]
    two, three = inspect_trace(write(tmp_path, records), agents=[2, 3]).kv_tokens
    assert two.peak == 2048 + 512 + 2 * 4
    assert three == KvNeed(3, typical=2572, peak=2572, scaled=False)


@pytest.mark.parametrize("version", ["0.32", "0.36"])
@pytest.mark.parametrize("name", RECORDS)
def test_the_best_reuse_is_what_a_simulated_server_with_room_gets(tmp_path, name, version):
    path, config = write(tmp_path, RECORDS[name]), tmp_path / "config.json"
    sizes = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 999}
    config.write_text(json.dumps(sizes | {"intermediate_size": 512}))
    found = inspect_trace(path, vllm_version=version)
    server = {"card": "rtx-4090", "vllm_flags": ["--num-gpu-blocks-override", "2000"], "vllm_version": version}
    summary = simulate(config, Load(trace=path, agents=1, limit=found.tasks), **server, out=tmp_path / "run")
    assert summary.cached_fraction == pytest.approx(found.best_cached_fraction, abs=1e-6)
    assert set(found.warnings) <= set(summary.warnings)
    assert inspect_trace(tmp_path / "run").prompt_tokens == found.prompt_tokens == summary.prompt_tokens


@pytest.mark.parametrize("name", RECORDS)
def test_a_saved_workload_has_the_same_shapes_and_no_text(tmp_path, name):
    path, out = write(tmp_path, RECORDS[name]), tmp_path / "new" / "workload.jsonl"
    inspect_trace(path, out=out)
    assert shapes(make_workload(Load(trace=out))) == shapes(make_workload(Load(trace=path)))
    assert not any(word in out.read_text() for word in ("Done", "Mend", "look"))


def test_no_file_is_overwritten(tmp_path):
    path = write(tmp_path, RECORDS["mooncake"])
    before = path.read_bytes()
    with pytest.raises(InputError, match="already exists"):
        inspect_trace(path, out=path)
    assert path.read_bytes() == before


def test_a_trace_that_breaks_off_leaves_no_half_workload(tmp_path):
    path = write(tmp_path, [*RECORDS["conversations"], {"messages": 3}])
    with pytest.raises(InputError, match="line 3"):
        inspect_trace(path, out=tmp_path / "workload.jsonl")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["conversations", "mlperf"])
def test_forgetting_old_messages_changes_no_figure(tmp_path, monkeypatch, name):
    path = write(tmp_path, RECORDS[name])
    remembering = inspect_trace(path)
    monkeypatch.setattr("loadgen.workload.traces.tasks.digests.REMEMBERED_MESSAGES", 0)
    assert inspect_trace(path) == remembering


def test_task_families_are_inspected_by_name():
    found = inspect_trace("database", limit=2)
    assert (found.format, found.tasks, found.token_counts) == ("suite", 2, "estimated")
    assert found.best_cached_fraction > found.best_cached_fraction_within_tasks > 0


def test_a_tokenizer_replaces_the_estimate(tmp_path):
    letters = {"model": {"type": "BPE", "vocab": {"?": 0}, "merges": [], "unk_token": "?"}, "version": "1.0"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(letters))
    messages = [{"role": "user", "content": "x" * 1000}, {"role": "assistant", "content": "hello"}]
    found = inspect_trace(write(tmp_path, [{"messages": messages}]), tokenizer=tmp_path)
    assert (found.prompt_tokens, found.output_tokens, found.token_counts) == (1000 + 5 + 3, 5 + 1, "tokenizer")
    assert not warned(found, "estimated")


def test_the_command_prints_text_or_json_and_refuses_bad_flags(tmp_path):
    def inspect(*flags):
        command = [sys.executable, "-m", "loadgen", "inspect", write(tmp_path, RECORDS["mlperf"]), *flags]
        return subprocess.run(command, capture_output=True, text=True)

    text, as_json, bad = inspect(), inspect("--json", "--agents", "3"), inspect("--agents", "many")
    assert text.stdout.startswith("2 tasks, 6 steps") and "--tokenizer" in text.stderr
    found = json.loads(as_json.stdout)
    assert (found["format"], found["tasks"], found["steps"], found["kv_tokens"][0]["agents"]) == ("mlperf", 2, 6, 3)
    assert bad.returncode == 2 and "--agents takes whole numbers" in bad.stderr


def test_a_task_of_too_many_steps_is_refused(tmp_path):
    task = {"family": 0, "prefix_tokens": 0, "steps": [{"new_tokens": 1, "output_tokens": 1}] * 5001}
    with pytest.raises(InputError, match="line 1: a task may have at most 5,000 steps"):
        inspect_trace(write(tmp_path, [task]))
