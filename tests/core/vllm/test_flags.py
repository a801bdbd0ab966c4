import pytest

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags, expand_size
from loadgen.core.vllm.server_settings import FIT_TO_MEMORY, read_settings, with_config_file

MTP = '{"method":"mtp","num_speculative_tokens":1}'


def settings(line):
    return read_settings(Flags.parse(line))


@pytest.mark.parametrize(
    "line",
    [
        "--max-model-len 16384 --tensor-parallel-size 2",
        "--max-model-len=16K -tp 2",
        "--max_model_len 16.384k --tensor_parallel_size=2",
        "--max-model-len 1 --max-model-len 16384 --tensor-parallel 2",
        "vllm serve org/model --max-model-len 16384 \\\n -tp=2",
        "A=1 /venv/bin/vllm serve --model org/model --max-model-len 16384 -tp 2",
        "python -m vllm.entrypoints.openai.api_server --max-model-len 16384 -tp 2",
        "docker run --name vllm -p 80:80 vllm/vllm-openai:v0.32.0 org/model --max-model-len 16384 -tp 2",
    ],
)
def test_every_spelling_gives_the_same_settings(line):
    assert settings(line) == settings("--max-model-len 16384 --tensor-parallel-size 2") != settings("")
    assert Flags.parse(line).misspelt("0.36") == []
    assert Flags.parse(line).model == ("org/model" if "org/model" in line else None)


def test_switches_levels_and_special_values():
    read = settings("--enable-prefix-caching --no-enable-prefix-caching -O0 --max-model-len -1 --watermark .1")
    assert (read.enable_prefix_caching, read.optimization_level, read.watermark) == (False, 0, 0.1)
    assert read.max_model_len == settings("--max-model-len auto").max_model_len == FIT_TO_MEMORY
    assert settings("--prefix-cache-retention-interval None").prefix_cache_retention_interval is None
    assert [expand_size(text) for text in ("16k", "16K", "3G", "1.5K")] == ["16000", "16384", str(3 * 2**30), "1.5K"]


def test_speculation_as_json_dotted_keys_or_shortcuts():
    expected = settings(["--speculative-config", MTP]).speculative_config
    assert (expected.method, expected.num_speculative_tokens) == ("mtp", 1)
    assert settings("-sc.method mtp --speculative_config.num_speculative_tokens=1").speculative_config == expected
    assert settings("--spec-method mtp --spec-tokens 1").speculative_config == expected


def test_a_dotted_key_replaces_json_on_its_own_line_but_amends_what_it_overrides():
    assert Flags.parse(["-sc", MTP, "-sc.method", "ngram"]).json("speculative-config") == {"method": "ngram"}
    base = Flags.parse(["-sc", MTP])
    assert base.override("-sc.num_speculative_tokens 3").json("speculative-config") == {
        "method": "mtp",
        "num_speculative_tokens": 3,
    }
    assert base.json("speculative-config")["num_speculative_tokens"] == 1
    assert read_settings(base.override("--speculative-config None")).speculative_config is None


def test_arguments_come_back_whole():
    line = "--served-model-name a b --no-async-scheduling --middleware x --middleware y --new-flag 3 --root-path=-x"
    assert Flags.parse(line).arguments() == line.split()
    assert Flags.parse("--port 1 --seed 2").override("--port 3").without("seed").arguments() == ["--port", "3"]


def test_a_config_file_yields_to_the_command_line(tmp_path):
    path = tmp_path / "vllm.yaml"
    path.write_text("max-model-len: 4096\nmax_num_seqs: 8\nenforce-eager: true\nspeculative-config: {method: mtp}\n")
    read = read_settings(with_config_file(Flags.parse(["--max-num-seqs", "4", "--config", str(path)])))
    assert (read.max_model_len, read.max_num_seqs, read.enforce_eager) == (4096, 4, True)
    assert read.speculative_config.method == "mtp"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-model-len", "--max-model-len takes one value"),
        ("--max-model-len lots", "--max-model-len cannot be lots"),
        ("--max-model-len 0", "--max-model-len cannot be 0"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization cannot be 90"),
        ("--gpu-memory-utilization nan", "--gpu-memory-utilization cannot be nan"),
        ("--enforce-eager true", "takes no value"),
        ("-sc {method:mtp}", "not valid JSON"),
        ("-sc [1]", "JSON object"),
        ("-sc.num_spec_tokens 1", "Did you mean num_speculative_tokens?"),
        ("-sc.num_speculative_tokens 0", "for num_speculative_tokens"),
        ("-sc.method mtp --spec-method mtp", "exclude each other"),
        ("model stray --port 1", "the word after the model belongs to no flag"),
        ("--port '1", "Cannot split"),
    ],
)
def test_bad_flags_are_named(line, message):
    with pytest.raises(InputError, match=message):
        settings(line)


def test_a_slip_of_the_fingers_is_told_from_another_versions_flag():
    (sentence,) = Flags.parse("--num-gpu-block-override 30 --disable-log-requests --swap-space 4").misspelt("0.32")
    assert "Did you mean --num-gpu-blocks-override?" in sentence
    assert len(Flags.parse("--max-model-length 1 --gpu-mem-utilization 1").misspelt("0.32")) == 2
