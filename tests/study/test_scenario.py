import shlex
import subprocess
import textwrap

import pytest

from loadgen import InputError
from loadgen.study.scenario import Overrides, load_scenario
from loadgen.study.scenario_file import shipped_scenarios

ARMS = "arms:\n  base:\n  mtp: --spec-method mtp --spec-tokens 1\n"


@pytest.fixture
def load(tmp_path):
    def load(text, simulated=False, **overrides):
        (tmp_path / "s.yaml").write_text(text)
        return load_scenario(tmp_path / "s.yaml", simulated, Overrides(**overrides))

    return load


def test_an_arm_takes_a_length_and_is_warned_of_one_share_for_several_drafts(load):
    arm = "  {}: {{flags: --spec-method mtp --spec-tokens 3, simulation: {{{}}}}}\n"
    scenario = load(ARMS + arm.format("a", "acceptance_length: 1.875") + arm.format("b", "acceptance: 0.6"), True)
    assert [arm.acceptance.at(3).rates for arm in scenario.arms[2:]] == [(0.5, 0.25, 0.125), (0.6,)]
    assert [text.partition(":")[0] for text in scenario.warnings] == ["b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ARMS + "modle: m", "unknown key modle. Did you mean model?"),
        (ARMS + "workload: {agnets: 2}", "unknown key workload.agnets. Did you mean agents?"),
        (ARMS + "workload: {tool-delay: 2}", "Did you mean tool_delay?"),
        (ARMS + "server: {strat: x}", "unknown key server.strat. Did you mean start?"),
        (ARMS + "  third: {flag: -O1}", "unknown key arms.third.flag. Did you mean flags?"),
        (ARMS + "  third: {simulation: {aceptance: 1}}", "Did you mean acceptance?"),
        (ARMS + "  third: {baseline: bse}", "arms.third: its baseline bse is not an arm. Did you mean base?"),
        (ARMS + "  ../out: -O1", "the name becomes a folder"),
        (ARMS + "  control-mtp: -O1", "Rename the arm"),
        (ARMS + "  MTP: -O1", "Rename the arm"),
        (ARMS + "  mtp: -O1", "the key mtp stands twice"),
        (ARMS + "  third: --speculative-config {method:mtp}", "arms.third: --speculative-config is not valid JSON"),
        (ARMS + "  third: --port 9", "all arms share one port"),
        (ARMS + "  third: {url: 'ftp://x'}", "arms.third.url"),
        (ARMS + "workload: {agents: 0}", "workload: --agents must be"),
        (ARMS + "launches: 0", "launches"),
        (ARMS + "server: {start: 'vllm serve {modle}'}", "server.start holds {modle}. Did you mean model?"),
        (ARMS + "server: {start: vllm serve m --max-model-len 9}", "Move it to `flags`"),
        (ARMS + "server: {start: vllm serve m -tp 2}", "Move it to `flags`"),
        (ARMS + "server: {start: vllm serve m --port 8001}", "another port than 8000"),
        (ARMS + "  third: {url: 'http://x', start: vllm}", "either a url or its start"),
        (ARMS + "  third: {start: vllm serve m -tp 2}", "arms.third: server.start sets -tp"),
        (ARMS + "replicas: 0", "replicas"),
        (ARMS + "routing: round-robin", "Set replicas"),
        (ARMS + "plain_benchmark: {streams: 10000000000}", "plain_benchmark"),
        (ARMS + "model: qwen3-8b\nflags: vllm serve qwen3.5-9b", "the pasted line names qwen3.5-9b"),
        ("model: m", "the key arms is missing"),
        ("arms: {}", "arms"),
    ],
)
def test_a_fault_is_named_with_its_file_and_key(load, text, message):
    with pytest.raises(InputError) as error:
        load(text)
    assert "s.yaml" in str(error.value) and message in str(error.value)


def test_an_unknown_name_gets_the_nearest_shipped_one():
    with pytest.raises(InputError, match="Did you mean rtx4090-mtp"):
        load_scenario("rtx4090", True)


@pytest.mark.parametrize(
    "flags",
    [
        "--max-model-len 8k --chat-template 'a b'",
        "vllm serve org/m --max_model_len=8k --chat-template 'a b'",
        "[--max-model-len 8k, --chat-template 'a b']",
        "[--max-model-len, 8k, --chat-template, a b]",
        "|\n  --max-model-len 8k \\\n  --chat-template 'a b'",
    ],
)
def test_flags_may_be_written_in_several_ways(load, flags):
    assert load(f"{ARMS}flags: {flags}").arms[0].flags.arguments() == [
        "--max-model-len",
        "8k",
        "--chat-template",
        "a b",
    ]


def test_the_model_and_the_flags_reach_the_command_as_text(load):
    hostile = "a b; touch $HOME/x `id` {port}"
    scenario = load(
        f"""server: {{start: 'printf "%s\\n" "{{model}}"'}}\narms:\n  base: [--chat-template, "{hostile}"]""",
        model="it's",
    )
    printed = subprocess.check_output(scenario.commands.launch(scenario.arms[0].flags).start, shell=True, text=True)
    assert printed.splitlines() == ["it's", "--chat-template", hostile]


def test_secrets_are_masked_in_the_command_that_is_shown(load):
    scenario = load(ARMS + "flags: --api-key first-secret\nserver: {start: 'HF_TOKEN=second-secret vllm serve m'}")
    assert shlex.split(scenario.commands.shown(scenario.arms[0].flags)) == [
        "HF_TOKEN=***",
        "vllm",
        "serve",
        "m",
        "--api-key",
        "***",
    ]


def test_paths_are_relative_to_the_file_and_options_win(load, tmp_path):
    text = ARMS + "workload: {trace: t.jsonl, agents: 2}\nsimulation: {trace: fit.jsonl, profile: p.json}\ncard: l4"
    assert load(text).arms[0].load.trace == tmp_path / "t.jsonl"
    simulated = load(text, simulated=True, agents=7)
    assert (simulated.arms[1].load.trace, simulated.arms[1].load.agents) == (tmp_path / "fit.jsonl", 7)
    assert (simulated.simulated_server.profile, simulated.simulated_server.card) == (tmp_path / "p.json", None)
    assert load(text, card="l40s").simulated_server.profile is None


def test_a_scenario_is_read_as_its_writer_means_it(load, tmp_path):
    for folder in ("checkpoint", "families", "qwen3-8b"):
        (tmp_path / folder).mkdir()
    scenario = load(
        "model: checkpoint\nworkload: {limit: 010, warm_up: false, tasks: families}\narms:\n  off:\n  on: -O1"
    )
    assert [(arm.name, arm.load.limit) for arm in scenario.arms] == [("off", 10), ("on", 10)]
    assert scenario.warm_up is False and scenario.arms[0].load.tasks == str(tmp_path / "families")
    assert scenario.commands.model == scenario.simulated_server.model == str(tmp_path / "checkpoint")
    assert load(ARMS + "model: qwen3-8b").simulated_server.model == "qwen3-8b"


def test_an_option_that_every_arm_overrules_is_refused():
    with pytest.raises(InputError, match="--agents would change nothing"):
        load_scenario("agent-sweep", True, Overrides(agents=3))


def test_simulation_flags_do_not_reach_a_real_server():
    assert "num-gpu-blocks-override" in load_scenario("rtx4090-mtp", True).arms[0].flags
    assert "num-gpu-blocks-override" not in load_scenario("rtx4090-mtp", False).arms[0].flags


def test_an_arm_that_others_name_is_a_baseline():
    arms = load_scenario("agent-sweep", True).arms
    assert {arm.name: arm.baseline for arm in arms if arm.load.agents == 4} == {"plain-4": None, "mtp-4": "plain-4"}


@pytest.mark.parametrize("name", shipped_scenarios())
def test_a_copy_of_a_shipped_scenario_is_the_same_scenario(name, command, load):
    original, copy = load_scenario(name, True), load(command("study", name, "--show").out, simulated=True)
    assert (copy.arms, copy.keys.server) == (original.arms, original.keys.server)
    assert copy.simulated_server.profile == original.simulated_server.profile


@pytest.mark.parametrize(
    "holder",
    [
        "environment: [LICENCE=open-sesame-0042]",
        "environment:\n  LICENCE: 'open-sesame-0042'",
        "environment: {LICENCE: open-sesame-0042, N: 3}",
        "env:\n- name: LICENCE\n  value: open-sesame-0042",
        'env: [{"name": "LICENCE", "value": "open-sesame-0042"}]',
        "---\nkind: Secret\nstringData:\n  hub: sesame\n  pem: |\n    sesame",
        "---\ndata: {hub: sesame}\nkind: Secret",
    ],
)
def test_show_masks_a_key_in_a_pasted_manifest_whatever_it_is_called(holder, command, tmp_path):
    kept = "command: MODEL=Qwen/Qwen3-8B VLLM_ATTENTION_BACKEND=FLASHINFER_MLA vllm serve --max-num-seqs ${SEQS:-3}"
    manifest = textwrap.indent(f"{kept}\n{holder}", "  ")
    (path := tmp_path / "s.yaml").write_text(f"flags: |\n{manifest}\n{ARMS}")
    printed = command("study", str(path), "--show").out
    assert "sesame" not in printed
    assert kept in printed
    assert printed.endswith(ARMS)


@pytest.mark.parametrize("name", shipped_scenarios())
def test_show_masks_nothing_in_a_shipped_scenario(name, command):
    assert "***" not in command("study", name, "--show").out


def test_help_names_every_shipped_scenario(command):
    assert len(shipped_scenarios()) >= 5
    printed = command("study", "--help").out
    assert all(name in printed for name in shipped_scenarios())
