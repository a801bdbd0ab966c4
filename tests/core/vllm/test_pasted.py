"""Whatever form the flags are pasted in, they are all read, or the paste is refused."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import read_settings

MTP = '{"method":"mtp","num_speculative_tokens":1}'
VALUES = {"max-num-seqs": ("4",), "enforce-eager": True, "speculative-config": (MTP,)}
WORDS = ["--max-num-seqs", "4", "--enforce-eager", "--speculative-config", MTP]
FLAGS = shlex.join(WORDS)
LOGGED = (
    "{'model_tag': 'org/m', 'model': 'org/m', 'max_num_seqs': 4, 'enforce_eager': True, "
    "'speculative_config': {'method': 'mtp', 'num_speculative_tokens': 1}}"
)
LOG_LINE = f"(APIServer pid=1) INFO 12-27 07:49:22 [api_utils.py:286] non-default args: {LOGGED}"
CONTINUED = f"--max-num-seqs 4 \\\n  --enforce-eager \\ \r\n  --speculative-config '{MTP}'"

SHELL_LINES = [
    f"org/m {FLAGS}",
    f"vllm serve org/m {FLAGS}",
    f"$ vllm serve org/m \\\n {CONTINUED}\n",
    f"# vllm serve org/m {FLAGS}",
    f"> vllm serve org/m \\\n> {FLAGS}",
    f"!vllm serve org/m \\ {FLAGS}",
    f"(venv) me@gpu:~/x$ uv run vllm serve\u00a0org/m {FLAGS}  # --max-num-seqs 8",
    f"# the server\nvllm serve org/m `# small` \\\n {FLAGS}",
    f"nohup python3 -m vllm.entrypoints.openai.api_server --model org/m {FLAGS} > vllm.log 2>&1 &",
    f"python -m vllm.entrypoints.cli.main serve org/m >log {FLAGS}&",
    f"cd /srv && .venv/bin/vllm serve org/m {FLAGS} 2>&1 | tee -a vllm.log; echo done",
    f"docker run --runtime nvidia --gpus all -v ~/.cache:/root/.cache -p 8000:8000 --ipc=host "
    f"vllm/vllm-openai:latest --model org/m {FLAGS}",
    f"docker run --rm --group-add=video --cap-add=SYS_PTRACE --security-opt seccomp=unconfined --device /dev/kfd "
    f"--device /dev/dri vllm/vllm-openai-rocm:v0.32.0 org/m {FLAGS}",
    f"sudo docker run -it --network=host --shm-size 16G rocm/vllm:latest vllm serve org/m {FLAGS}",
    f"docker run --privileged=true -p8000:8000 public.ecr.aws/q9t5s3a7/vllm-cpu-release-repo:v0.32.0 org/m {FLAGS}",
    f"podman run -d --name vllm --entrypoint vllm vllm/vllm-openai-cpu:latest-x86_64 serve org/m {FLAGS}",
    f"docker run --entrypoint bash ours:1 -c {shlex.quote(f'pip install -U x && vllm serve org/m {FLAGS}')}",
]
OTHER_FORMS = [
    json.dumps(["org/m", *WORDS]),
    json.dumps(["vllm", "serve", "org/m", *WORDS], indent="\t"),
    json.dumps(["/bin/sh", "-c", f"vllm serve org/m {CONTINUED}"]),
    json.dumps(["--model=org/m", "--max-num-seqs=4", "--enforce-eager", f"--speculative-config={MTP}"]),
    f"command: [vllm, serve]\nargs:\n- org/m\n- --max-num-seqs\n- 4\n- --enforce-eager\n- -sc\n- '{MTP}'\n",
    LOGGED,
    LOG_LINE,
    f"INFO vLLM API server version 0.32.0\r\n{LOG_LINE}\r\nINFO it's {{ready\r\n",
]


@pytest.mark.parametrize("text", SHELL_LINES + OTHER_FORMS)
def test_a_paste_gives_its_flags_as_a_string_and_as_one_word(text):
    assert Flags.parse(text) == Flags.parse([text]) == Flags(VALUES, "org/m")


@pytest.mark.parametrize("text", [line for line in SHELL_LINES if line.startswith(("docker", "podman", "nohup"))])
def test_so_does_a_line_without_quotes_around_it(text):
    assert Flags.parse(shlex.split(text)) == Flags(VALUES, "org/m")


@pytest.mark.parametrize(
    "words",
    [
        ["--max-num-seqs 4", "--enforce-eager", f"-sc '{MTP}'"],
        ["--max-num-seqs=4 --enforce-eager", "-sc", MTP],
        ["--enforce-eager", '["--max-num-seqs", 4]', f"-sc={MTP}"],
        ["--max-num-seqs", 4, " --enforce-eager", "\\", "-sc", MTP],
        [f"-sc='{MTP}' --max-num-seqs 4 --enforce-eager"],
        [f"--max-num-seqs=4 --enforce-eager -sc='{MTP}'"],
    ],
)
def test_groups_and_single_words_mix(words):
    assert Flags.parse(words) == Flags(VALUES)


def test_flags_after_a_paste_win():
    for paste in (
        [LOG_LINE, "--max-num-seqs", "8"],
        f"{LOG_LINE} --max-num-seqs 8",
        [SHELL_LINES[1], "--max-num-seqs=8"],
    ):
        assert Flags.parse(paste).text("max-num-seqs") == "8"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("chat-template", ["{{ 'use --max-num-seqs; a > b' }} {% if x %}"]),
        ("allowed-origins", ['["a", "b"]']),
        ("served-model-name", ["my model", "it's"]),
        ("lora-modules", ['{"name": "a", "path": "b"}', '{"name": "c", "path": "d"}', "e=f g"]),
        ("hf-overrides", ['{"a": "x --dtype y"}']),
        ("download-dir", ["/my models/a & b"]),
    ],
)
def test_a_value_with_spaces_stays_one_value(name, values):
    spellings = [[f"--{name}", *values], shlex.join([f"--{name}", *values]), [f"--{name}={values[0]}", *values[1:]]]
    for spelling in spellings:
        assert Flags.parse(spelling).values == {name: tuple(values)}


def test_a_models_folder_may_hold_spaces():
    assert Flags.parse(["/my models/a", "--seed", "1"]).model == Flags.parse("'/my models/a'").model == "/my models/a"


@pytest.mark.parametrize("size", ["11.05 GiB", "11.05GiB", "'11.05 GiB'"])
def test_the_logs_size_of_the_cache_becomes_bytes_which_vllm_takes(size):
    assert Flags.parse(f"--kv-cache-memory {size}").arguments() == ["--kv-cache-memory-bytes", "11864847155"]


def test_nested_configs_as_vllm_0_32_logs_them():
    """The file is what vLLM's own parser and logger printed."""
    flags = Flags.parse(Path(__file__).with_name("non_default_args.log").read_text())
    assert (flags.model, flags.misspelt("0.32")) == ("Qwen/Qwen3-8B", [])
    assert "api-key" not in flags
    assert flags.json("kv-transfer-config")["kv_connector_extra_config"] == {"cpu_bytes_to_use": 1000}
    assert flags.json("attention-config")["backend"] == "FLASH_ATTN"
    assert (flags.text("device-ids"), flags.values["middleware"]) == ("0,1", ("a.b", "c.d"))
    read = read_settings(flags)
    assert (read.enable_prefix_caching, read.prefix_cache_retention_interval, read.max_model_len) == (False, None, -1)
    assert (read.optimization_level, read.cudagraph_capture_sizes) == (1, (1, 2))
    assert read.compilation_config.cudagraph_mode == "FULL_DECODE_ONLY"


@pytest.mark.parametrize(
    "line",
    [
        "VLLM_A=1 HF_TOKEN=sesame VLLM_B='x y' vllm serve m --seed 1",
        "VLLM_A=1 HF_TOKEN=sesame VLLM_B='x y' --seed 1",
        "export VLLM_A=1; export HF_TOKEN=sesame\nenv VLLM_B='x y' vllm serve m --seed 1",
        "VLLM_OUTSIDE=1 VLLM_A=1 docker run -e VLLM_A --env=HF_TOKEN=sesame -eVLLM_B='x y' image m --seed 1",
        "docker run --env-file variables --env 'VLLM_B=x y' image m --seed 1",
    ],
)
def test_variables_are_kept_and_secrets_apart(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("variables").write_text("# ours\nVLLM_A=1\nHF_TOKEN=sesame\n")
    flags = Flags.parse([line]).without("port").override("--seed 2")
    assert (flags.environment, flags.secret_environment) == ({"VLLM_A": "1", "VLLM_B": "x y"}, {"HF_TOKEN": "sesame"})
    assert "sesame" not in f"{flags} {flags.with_environment()}"
    assert Flags.parse(flags.with_environment()) == Flags({"seed": ("2",)}, None, flags.environment)


def test_a_secret_is_known_by_its_name_or_its_value():
    secrets = "AWS_ACCESS_KEY_ID=a GITHUB_PAT=a DB_PASS=a OTLP_HEADERS=a=b HF=hf_a HTTPS_PROXY=http://me:a@proxy"
    public = {"VLLM_MOE_TOKEN_THRESHOLD": "1", "PYTHONPATH": "x", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert Flags.parse([secrets, *map("=".join, public.items()), "--seed", "1"]).environment == public


@pytest.mark.parametrize(
    ("paste", "message"),
    [
        ("vllm serve a --seed 1 & vllm serve b", "more than one server"),
        ("vllm serve a --served-model-name x\nvllm serve b", "more than one server"),
        (f"{LOG_LINE}\n{LOG_LINE.replace('4,', '8,')}", "more than one server"),
        ("vllm serve a; --max-num-seqs 4", "parts --max-num-seqs from the other"),
        (["--seed", "1", "vllm serve a"], "--seed stands before the pasted command"),
        ("vllm serve <model> --max-num-seqs 4", "placeholder"),
        ("--served-model-name a \u2014max-num-seqs 4", "typographic dash"),
        ("--served-model-name a VLLM_A=1", "VLLM_A stands after"),
        (["--port", "8000 --max-num-seqs 4"], "holds --max-num-seqs"),
        ("python -m sglang.launch_server --model-path m", "does not start vLLM"),
        ("docker run --gpus all", "names no image"),
        ("docker run --env-file nowhere image", "nowhere, which is not here"),
        (LOG_LINE[:-1], "cut short"),
        ("non-default args: {'a': 1 +}", "Cannot read"),
        ('["--seed", "1"', "line 1 is not valid YAML"),
        ('[["--seed"]]', "more than a list of words"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        ("vllm serve m HF_TOKEN=sesame", r"HF_TOKEN=\*\*\* belongs to no flag"),
    ],
)
def test_what_cannot_be_read_whole_is_refused(paste, message):
    with pytest.raises(InputError, match=message):
        Flags.parse(paste)


PIECES = [*"\\'\"[]{}<>&|;#$= \n:,-", "vllm serve ", "docker run ", "--seed", "-e", "A=", "m", "non-default args: {"]


@seed(0)
@settings(max_examples=400, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), max_size=3))
def test_nothing_pasted_gives_a_traceback(words):
    for paste in (words, " ".join(words)):
        try:
            Flags.parse(paste)
        except InputError as error:
            assert str(error).endswith(".")
