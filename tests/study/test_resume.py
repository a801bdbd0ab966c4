import hashlib
import json
import shutil

import pytest

import loadgen
from loadgen.study import benches
from loadgen.study.resume import digest, read_by_command, read_by_load
from tests.mock_vllm import MockVllm

STEP = {"new_tokens": 70, "output_tokens": 6}
SIMULATED = {"model": "qwen3-8b", "card": "h100-sxm", "flags": "--max-model-len 8192"}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def tasks(count):
    return (json.dumps({"family": 0, "prefix_tokens": 90, "steps": [STEP] * 2}) + "\n") * count


def scenario(folder, **keys):
    content = {"workload": {"trace": "traces", "agents": 1}, "plain_benchmark": False, "arms": {"only": None}}
    return write(folder / "s.yaml", json.dumps(content | keys))


def was_redone(study):
    return bool(list(study.glob("earlier/*/*")))


@pytest.fixture
def project(tmp_path, bare_machine):
    write(tmp_path / "project/traces/a.jsonl", tasks(2))
    return tmp_path / "project"


def test_a_changed_file_in_a_folder_of_traces_is_run_again(project):
    def run():
        return loadgen.run_study(scenario(project, **SIMULATED), simulate=True, out=project / "out").arms["only"].tasks

    assert run() == run() == 2 and not was_redone(project / "out")
    write(project / "traces/a.jsonl", tasks(3))
    assert run() == 3


def test_a_project_that_moved_keeps_its_arms_until_the_simulator_changes(project, tmp_path, monkeypatch):
    file = scenario(project, **SIMULATED)
    loadgen.run_study(file, simulate=True, out=project / "out")
    moved = project.rename(tmp_path / "elsewhere")
    installed = shutil.copytree(benches.OWN_CODE, tmp_path / "site", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(benches, "OWN_CODE", installed)
    loadgen.run_study(moved / "s.yaml", simulate=True, out=moved / "out")
    assert not was_redone(moved / "out")
    write(installed / "sim/engine/scheduler.py", "# another rule")
    loadgen.run_study(moved / "s.yaml", simulate=True, out=moved / "out")
    assert was_redone(moved / "out")


def test_all_the_code_that_decides_a_simulated_arm_is_where_its_digest_looks():
    assert all((benches.OWN_CODE / part).exists() for part in benches._SIMULATOR)


def test_an_edited_model_config_is_run_again(project):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "vocab_size": 1000}
    for layers in (4, 4, 8):
        assert not was_redone(project / "out")
        config = {"model_type": "llama", "num_hidden_layers": layers, "max_position_embeddings": 8192, **sizes}
        write(project / "checkpoint/config.json", json.dumps(config))
        loadgen.run_study(scenario(project, **SIMULATED | {"model": "checkpoint"}), simulate=True, out=project / "out")
    assert was_redone(project / "out")


def test_the_end_of_a_long_file_counts(tmp_path):
    def ending_in(byte):
        with (tmp_path / byte).open("wb") as file:
            file.seek(2**26 + 5)
            file.write(byte.encode())
        return digest(tmp_path / byte)

    assert ending_in("a") != ending_in("b")


def test_a_start_command_reads_its_scripts_what_they_name_checkpoints_and_the_installed_vllm(tmp_path):
    read = [
        write(tmp_path / "serve", '#!/bin/sh\n. "$(dirname "$0")/conf/env.sh"\nexec venv/bin/vllm serve "$@"'),
        write(tmp_path / "conf/env.sh", "TEMPLATE=chat.jinja"),
        write(tmp_path / "chat.jinja", ""),
        write(tmp_path / "venv/bin/vllm", ""),
        write(tmp_path / "venv/lib/python3.11/site-packages/vllm-0.32.0.dist-info/RECORD", ""),
        write(tmp_path / "my model/config.json", "{}").parent,
        write(tmp_path / "draft/config.json", "{}").parent,
    ]
    write(tmp_path / "cache/blob", "")
    command = """./serve 'my model' --download-dir cache -sc '{"model":"draft"}'"""
    assert set(read_by_command(command, tmp_path)) == set(read)


def test_a_family_reads_its_neighbours_and_its_data(tmp_path):
    read = [
        write(tmp_path / "shop.py", 'import helper\nCASES = HERE / "cases.json"\nPAGES = HERE / "pages"'),
        write(tmp_path / "helper.py", ""),
        write(tmp_path / "cases.json", ""),
        write(tmp_path / "pages/1.txt", "").parent,
    ]
    write(tmp_path / "notes.txt", "")
    assert set(read_by_load(loadgen.Load(tasks=str(read[0])))) == set(read)


def test_another_server_behind_the_same_url_is_measured_again(project):
    with MockVllm() as server:
        file = scenario(project, arms={"only": {"url": server.url}})
        for context in (8192, 8192, 4096):
            assert not was_redone(project / "out")
            server.max_model_len = context
            loadgen.run_study(file, out=project / "out")
    assert was_redone(project / "out")


def as_release_0_1_0_stored_it(launch, url, trace):
    """Its digest of a folder covered no trace in it."""
    content = b"%d:%b" % (trace.stat().st_size, trace.read_bytes()) if trace.is_file() else b""
    settings = {
        "server": url,
        "requests": {
            "temperature": 0.0,
            "thinking": False,
            "max_tokens": None,
            "strict_tools": False,
            "extra_body": {},
        },
        "energy": {"gpus": [], "dcgm_url": None},
        "connection": {"headers": {}},
        "lossless": None,
        "flags": None,
        "model_of_arm": None,
        "workload": {"trace": str(trace), "agents": 1},
        "plain": [],
        "digests": {str(trace): hashlib.sha256(content).hexdigest()[:16]},
    }
    record = {"settings": settings, "command": None, "failure": None, "incomplete": False, "warnings": []}
    write(launch / "launch.json", json.dumps(record))


def test_a_launch_of_format_1_is_measured_again_and_still_opens(project):
    with MockVllm() as server:
        file = scenario(project, arms={"only": {"url": server.url}}, workload={"trace": "traces", "agents": 1})
        first = loadgen.run_study(file, out=project / "out").arms["only"]
        as_release_0_1_0_stored_it(project / "out/only/launch-1", server.url, project / "traces")
        write(project / "traces/a.jsonl", tasks(3))
        assert loadgen.run_study(file, out=project / "out").arms["only"].tasks == 3
    assert loadgen.read_summary(project / "out/earlier/only/launch-1.1/agents").wall_s == first.wall_s


@pytest.mark.parametrize(
    "study_json", [{"source": "simulated"}, {"source": "simulated", "arms": {}, "comparisons": {}}]
)
def test_a_simulation_takes_over_no_folder_with_a_measured_arm(project, study_json):
    with MockVllm() as server:
        file = scenario(project, **SIMULATED, arms={"only": {"url": server.url, "flags": "--seed 1"}})
        stored = loadgen.run_study(file, out=project / "out").as_json()
    write(project / "out/study.json", json.dumps(stored | study_json))  # as a mixed or interrupted study leaves it
    with pytest.raises(loadgen.InputError, match="holds a measured study"):
        loadgen.run_study(file, simulate=True, out=project / "out")
    assert not was_redone(project / "out")
