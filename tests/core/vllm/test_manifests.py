"""Files that start vLLM, as people keep them: each gives all its flags, or is refused by name and without its keys."""

import json
import traceback
from pathlib import Path

import pytest
import yaml
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from loadgen.core.errors import InputError
from loadgen.core.user_files import read_yaml
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import read_settings

KEY = "sesame-0042"
FLAGS = "--max-model-len 8192 --max-num-seqs 3"
LIST = "org/m, --max-model-len, 8192, --max-num-seqs"
SERVE = "vllm serve org/m --max-model-len 8192"


def compose(service):
    lines = "".join(f"    {line}\n" for line in service.splitlines())
    return f"services:\n  store:\n    image: redis\n    command: redis-server --port 1\n  llm:\n{lines}"


def pod(container):
    lines = "".join(f"    {line}\n" for line in container.splitlines())
    return (
        f"apiVersion: v1\nkind: Secret\nstringData: {{token: {KEY}}}\n---\napiVersion: v1\nkind: Pod\nspec:\n"
        "  initContainers:\n  - {name: fetch, image: vllm/vllm-openai, args: [--model, other]}\n"
        f"  containers:\n  - {{name: proxy, image: envoy, args: [--port, 1]}}\n  - name: llm\n{lines}---\n"
    )


IMAGE = "image: vllm/vllm-openai:latest\n"
DEPLOYMENT = pod(f"{IMAGE}command: [/bin/sh, -c]\nargs: ['{SERVE} --max-num-seqs 3']")
READ = {
    "anchor": f"x-a: &a\n  {IMAGE}  command: org/m {FLAGS}\n{compose('<<: *a')}",
    "defaults": compose(f"{IMAGE}command: ${{M:-org/m}} --max-model-len ${{A:-${{B-8192}}}} ${{C:---max-num-seqs=3}}"),
    "empty default": compose(f"{IMAGE}command: org/m {FLAGS} ${{MORE:-}} ${{EAGER:+--enforce-eager}}"),
    "harmless variables": compose(f"{IMAGE}command: org/m {FLAGS} --port $PORT --api-key ${{KEY:?set it}}"),
    "own environment": compose(
        f"environment: [N=3, LICENCE={KEY}-long]\nentrypoint: [bash, -lc]\ncommand:\n- |\n  pip install x\n"
        f"  exec {SERVE} \\\n    --max-num-seqs $${{N:-9}}"
    ),
    "shell in a string": compose(f'{IMAGE}command: >\n  bash -c "sleep 1 &&\n  {SERVE}\n    --max-num-seqs 3"'),
    "entry point": compose(f"{IMAGE}entrypoint: vllm serve\ncommand: [{LIST}, 3]"),
    "own image": compose(f"build: {{context: ., args: [A=1]}}\ncommand: --model org/m {FLAGS}"),
    "comments": f"# vllm serve x\n# KV cache size: 5 tokens\n{compose(f'{IMAGE}command: org/m {FLAGS}  # -tp 2')}",
    "a service alone": f"  llm:\n    {IMAGE}    command: |\n      org/m \\\n      {FLAGS}\n",
    "a router beside": compose(f"{IMAGE}command: org/m {FLAGS}") + "  b: {image: vllm-router, command: --port 1}",
    "deployment": DEPLOYMENT,
    "deployment as JSON": json.dumps([*yaml.safe_load_all(DEPLOYMENT)][1], indent=1),
    "references": pod(f"{IMAGE}args: [{LIST}, $(N)]\nenv: [{{name: A, value: 3}}, {{name: N, value: $(A)}}]"),
    "flag and value in one item": pod(f"{IMAGE}args: [org/m, --max-model-len 8192, --max-num-seqs 3]"),
    "serving runtime": pod(f"{IMAGE}args: [{LIST}, 3, '--served-model-name={{{{.Name}}}}']"),
    "a container alone": f"- name: llm\n  {IMAGE}  args: [{LIST}, 3]",
    "values with a whole command": f"image:\n  repository: vllm/vllm-openai\n  command: [vllm, serve, {LIST}, 3]",
    "config": f"model: org/m\napi-key: {KEY}\nmax-model-len: 8192\nmax_num_seqs: 3\n",
    "unit": f"[Unit]\nDescription=vllm serve x\n[Service]\nExecStartPre=/bin/true\nExecStart=\n"
    f"ExecStart=-/bin/{SERVE} \\\n"
    f'# --seed 1\n  $MORE\nEnvironment="MORE=--max-num-seqs 3" HF_TOKEN={KEY}\n',
    "unit with docker": f"[Service]\nExecStart=/usr/bin/docker run --name %n vllm/vllm-openai org/m {FLAGS}\n",
    "Dockerfile": 'FROM vllm/vllm-openai\nRUN pip install x\nCMD ["org/m", "--max-model-len", "8192", \\\n'
    ' "--max-num-seqs", "3"]',
    "Dockerfile with a shell": f"FROM x\nARG A=3\nENV N=$A \\\n  B=1\nENV M org/m\nCMD {SERVE} --max-num-seqs $N",
    "assignments": '#!/bin/bash\nset -eu\nA="--max-num-seqs"\nA+=" ${1:-3}"\n: "${M:=org/m}"\n'
    'echo "vllm serve $M"\necho vllm serve $M\nexec vllm serve "$M" --max-model-len 8192 $A',
    "command in a variable": f'CMD="{SERVE}"\nCMD="$CMD --max-num-seqs 3"\neval "$CMD"',
    "batch job": f"#!/bin/bash\n#SBATCH --gres=gpu:1\nmodule load cuda\nsource .venv/bin/activate\nIP=$(hostname -i)\n"
    f'cat <<EOF\nit\'s\n  --seed N\nEOF\nif [ -z "$IP" ]; then\n  exit 1\nfi\nK={KEY}\nexport K\n'
    f"srun --ntasks=1 apptainer exec --nv $SIF {SERVE} --host $IP --api-key $K \\\n --max-num-seqs ${{N:-3}} &\n"
    "until curl -s localhost:8000/health; do sleep 5; done\nvllm bench serve --model org/m --seed 1\n",
    "options of the script": 'PORT=1\nwhile [[ $# -gt 0 ]]; do\n case "$1" in\n  --port|-p) PORT=$2; shift 2;;\n'
    f"  --help) usage;;\n esac\ndone\nmain() {{\n  {SERVE} --port $PORT --max-num-seqs 3\n}}\nmain",
    "another container first": f"docker run -d redis\ndocker run -v $(pwd):/m $IMAGE org/m {FLAGS}\ndocker logs -f llm",
    "no backslashes": "vllm serve\n  org/m\n  --max-model-len\n  8192\n\n  # few\n  --max-num-seqs 3\necho started",
    "Apptainer": f"srun apptainer run --nv ~/vllm.sif --model org/m {FLAGS}",
    "a later stage": f'FROM a\nCMD ["-tp"]\nFROM c\nENTRYPOINT {json.dumps(f"vllm serve org/m {FLAGS}".split())}',
    "over ssh": f"ssh gpu '{SERVE} --max-num-seqs 3'",
    "PowerShell": f'$env:HF_TOKEN = "{KEY}"\ndocker run `\n -v ${{PWD}}:/m `\n vllm/vllm-openai org/m `\n {FLAGS}',
    "cmd": f"docker run ^\n vllm/vllm-openai ^\n org/m {FLAGS}",
    "from a web page": f"```bash\n{SERVE} --max-num-seqs 3\n```",
}
REFUSED = [
    (
        compose(f"{IMAGE}command: org/m --max-num-seqs ${{N}}\nenvironment: {{N: 3, A: {KEY}}}"),
        r"\$N .* --max-num-seqs",
    ),
    (compose(f"{IMAGE}command: org/m --served-model-name a $MORE"), r"\$MORE"),
    (compose(f"{IMAGE}command: $VLLM_ARGS"), "VLLM_ARGS"),
    (compose(f"env_file: a\ncommand: sh -c '{SERVE} --max-num-seqs $${{N:-3}}'"), r"\{N\}"),
    (compose(f"{IMAGE}command: |\n  org/m --served-model-name a\n  # --max-num-seqs 3"), "# stands after"),
    (compose(f"{IMAGE}entrypoint: /start.sh\ncommand: {FLAGS}"), "does not start vLLM"),
    (compose(f"{IMAGE}extends: {{file: a, service: b}}"), "extends"),
    (compose(f"{IMAGE}command: a") + f"  b:\n    {IMAGE}    command: b", "more than one server"),
    (compose("image: ours\ncommand: org/m --max-model-len 1\nenvironment: [MAX_NUM_SEQS=3]"), "MAX_NUM_SEQS"),
    (compose(f"{IMAGE}environment: [HF_TOKEN={KEY}]"), "does not start vLLM"),
    (compose(f"{IMAGE}environment: {{HF_TOKEN: {KEY}\ncommand: a"), "line 8 is not valid YAML"),
    (compose(f"{IMAGE}environment: {{PASSWORD: *{KEY}}}"), "undefined alias"),
    (pod(f"command: [sh, -c]\nargs: ['{SERVE}', --max-num-seqs, 3]"), "--max-num-seqs stands after the script"),
    (pod(f"{IMAGE}args: [{LIST}, $(N)]\nenv: [{{name: N, valueFrom: {{}}}}]"), r"\$N"),
    (pod(f"{IMAGE}args: [org/m]\nenv: [{{name: MORE_ARGS, value: {FLAGS}}}]"), "MORE_ARGS holds --max-model-len"),
    (pod(f"{IMAGE}args: [org/m, --served-model-name, a, '{{{{ .Values.more }}}}']"), "Values.more"),
    (pod(f"{IMAGE}args:\n{{{{- toYaml .Values.args }}}}"), "helm template"),
    (f"servingEngineSpec:\n  vllmApiKey: {KEY}\n  modelSpec:\n  - modelURL: org/m", "modelURL .* Helm"),
    ("decode:\n  containers:\n  - {name: a, image: vllm, modelCommand: vllmServe, args: [--seed, 1]}", "modelCommand"),
    (f"vllm:\n  command: [vllm, serve, org/m]\n  maxNumSeqs: 3\n  token: {KEY}", "maxNumSeqs"),
    ("kind: InferenceService\nspec:\n  predictor:\n    model:\n      args: [--max_model_len=1]", "--max-model-len"),
    (f"replicas: 1\nlogin: {KEY}", "hold no command"),
    (f"[Service]\nEnvironment=N=3\nEnvironmentFile=/a\nExecStart={SERVE} --max-num-seqs $N", r"\{N\}"),
    (f'FROM x\nENV A={KEY}\nCMD ["./start.sh"]', "start.sh"),
    (f"CMD ['--api-key', '{KEY}']", "CMD is not valid JSON"),
    (f"MAX_NUM_SEQS=3\nLOGIN={KEY}", "MAX_NUM_SEQS"),
    (f'VLLM_ARGS="{FLAGS}"\n', "VLLM_ARGS"),
    ("model: org/m\nargs: [--seed, 1]", "sets model"),
    (f'{{"MODEL": "org/m", "login": "{KEY}"}}', "vllm serve"),
    (f'CMD="{SERVE}"\n[ -n "$H" ] && CMD+=" --host $H"\nexec $CMD', r"\{CMD\}"),
    (f"{SERVE}\n$EXTRA_ARGS", "EXTRA_ARGS"),
    (f"{SERVE} --served-model-name $MORE_FLAGS", "MORE_FLAGS"),
    (f'{SERVE} "$@"', r"\$@"),
    (f"{SERVE} --served-model-name a $(cat flags)", r"\$\(cat"),
    (f"N=$(nproc)\n{SERVE} --max-num-seqs $N", r"\$N "),
    (f'A=(--seed 1)\n{SERVE} "${{A[@]}}"', r"\{A\}"),
    (f"A=\nif true; then A=--enforce-eager; fi\n{SERVE} $A", r"\{A\}"),
    (f'[ -n "$X" ] && A=--enforce-eager\n{SERVE} ${{A:-}}', r"\{A\}"),
    (f"for N in 1 2; do\n  {SERVE} --max-num-seqs $N\ndone", r"\{N\}"),
    (f"N=1\nup() {{ {SERVE} --max-num-seqs $N; }}\nN=2\nup", r"\{N\}"),
    (f"up() {{ {SERVE} --max-num-seqs ${{N:-1}}; }}\nN=2\nup", r"\{N\}"),
    (f"source site.env\n{SERVE} --max-num-seqs ${{N:-3}}", r"\{N\}"),
    ("if true; then MODEL=a; else MODEL=b; fi\nvllm serve $MODEL", r"\{MODEL\}"),
    (f"{SERVE} --served-model-name a\nb --max-num-seqs 3", "parts --max-num-seqs"),
    (f"{SERVE} --served-model-name a \u201c--max-num-seqs 3\u201d", "holds --max-num-seqs"),
    (f"{SERVE} --served-model-name a %MORE%", "%MORE%"),
    (f"docker run $OPTIONS vllm/vllm-openai org/m {FLAGS}", "OPTIONS"),
    (f"#!/bin/sh\nexport A={KEY}\npython serve.py {FLAGS}", "does not start vLLM"),
    (f"[server]\nkey = {KEY}\n", "not valid YAML"),
    (f"some notes\nand {KEY}", "does not start vLLM"),
    (f"vllm serve org/m {KEY}", "the word after the model"),
    (f"vllm serve https://me:{KEY}@host/m", "model's place"),
    (f"{SERVE} --api-key:{KEY}", "--api-key is followed"),
    (f"{SERVE} --max-num-seqs '3 {KEY}'", "--max-num-seqs cannot be"),
    (f"non-default args: {{'api_key': '{KEY}' +}}", "Cannot read"),
    ("A=xx\n" + "A=$A$A\n" * 40 + SERVE, "too long"),
]


def as_windows_saves(text):
    return "\ufeff" + text.replace("\n", "\r\n")


@pytest.mark.parametrize("name", READ)
def test_every_flag_is_read(name):
    for paste in (READ[name], [READ[name]], [as_windows_saves(READ[name])]):
        flags = Flags.parse(paste).without("port", "host", "api-key", "served-model-name")
        assert (flags.model, flags.arguments()) == ("org/m", FLAGS.split())
        assert KEY not in str(flags.environment)


@pytest.mark.parametrize("name", READ)
def test_flags_after_it_win(name):
    assert Flags.parse([READ[name], "--max-num-seqs", "5"]).text("max-num-seqs") == "5"


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_what_might_hold_a_flag_is_refused_by_name_and_nothing_else_is_shown(text, message):
    for paste in (text, [as_windows_saves(text)]):
        with pytest.raises(InputError, match=message) as raised:
            read_settings(Flags.parse(paste))
        assert KEY not in "".join(traceback.format_exception(raised.value))


def test_the_release_is_that_of_the_servers_own_image():
    text = "# vllm/vllm-openai:v0.33.0\n" + compose("image: vllm/vllm-openai:${TAG:-v0.34.0}\ncommand: org/m")
    assert (Flags.parse(text).version, Flags.parse(["TAG=v0.35.0", text]).version) == ("0.34.0", "0.35.0")
    assert Flags.parse(f"pip install vllm==0.33.0\n{SERVE}").version == "0.33.0"


def test_only_what_a_script_exports_reaches_the_server():
    script = f"#!/bin/sh\nVLLM_A=1\nexport VLLM_B=$VLLM_A HF_TOKEN=$HF_TOKEN\nVLLM_C=2 {SERVE}\nexport VLLM_D=1"
    flags = Flags.parse(script)
    assert (flags.environment, flags.secret_environment) == ({"VLLM_B": "1", "VLLM_C": "2"}, {})


def test_a_model_that_is_not_set_stays_a_placeholder():
    assert [Flags.parse(text).model for text in ("MODEL=$1\nvllm serve $MODEL", "vllm serve $HOME/m")] == [
        "$MODEL",
        "$HOME/m",
    ]


def test_a_compose_file_is_read_by_name_with_the_variables_beside_it(tmp_path):
    (tmp_path / ".env").write_text(as_windows_saves(f"# ours\nN=3\nLOGIN={KEY}\n"))
    (path := tmp_path / "compose.yaml").write_text(
        as_windows_saves(compose(f"{IMAGE}command: m --max-num-seqs ${{N:-9}}"))
    )
    assert Flags.parse(str(path)) == Flags({"max-num-seqs": ("3",)}, "m")
    assert Flags.parse(["N=4", str(path)]).text("max-num-seqs") == "4"


def test_a_broken_scenario_is_not_quoted_in_a_traceback(tmp_path):
    (path := Path(tmp_path, "scenario.yaml")).write_text(f"flags: --api-key {KEY}: a\n")
    with pytest.raises(InputError, match="line 1") as raised:
        read_yaml(path)
    assert KEY not in "".join(traceback.format_exception(raised.value))


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(st.sampled_from(list(READ.values())), st.integers(0, 400), st.integers(0, 30), st.sampled_from("'\"\n$:{[( \\"))
def test_a_damaged_paste_gives_no_traceback(text, start, length, stray):
    try:
        Flags.parse([text[:start] + stray + text[start + length :]])
    except InputError as error:
        assert str(error).endswith(".")
