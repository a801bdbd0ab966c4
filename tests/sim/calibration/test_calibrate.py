import json
import shutil
from pathlib import Path
from statistics import fmean

import msgspec
import pytest
from msgspec.structs import replace

from loadgen import InputError, Load, Sweep, calibrate, plan, read_summary, simulate
from loadgen.sim.calibration.cases import Case, FrozenCase
from loadgen.sim.calibration.fit import CORRECTIONS, FURTHEST, Expectation
from loadgen.sim.calibration.frozen_steps import FrozenSteps
from loadgen.sim.recorded_run import open_recorded_run
from loadgen.sim.simulation import Simulation
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.timing.defaults import default_terms
from loadgen.sim.timing.profile import Hardware, load_profile
from tests.places import RECORDINGS

HOST = RECORDINGS / "host-a"
MODEL = "qwen3.5-27b-int4"
PROBES = sorted(HOST.glob("*/probe-*"))
AGENTS = HOST / "plain-104/tools-4-agents"
DEFAULTS = default_terms(CARDS["h100-sxm"])


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "probed.json"
    calibrate(PROBES, out=path)
    return path


def edited(**changes):
    folder = Path(shutil.copytree(PROBES[0], "edited"))
    (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | changes))
    return folder


@pytest.mark.parametrize("run", [AGENTS, HOST / "mtp1-59/tools-4-agents"])
def test_a_profile_from_probes_stays_near_agents_that_the_defaults_were_fitted_to(probed, run):
    real, simulated = read_summary(run), simulate(like=run, profile=probed, seeds=3)
    assert simulated.tasks_per_hour == pytest.approx(real.tasks_per_hour, rel=0.1)
    assert simulated.joules_per_task == pytest.approx(real.joules_per_task, rel=0.15)
    assert (simulated.calibration.status, simulated.calibration.error) == ("calibrated", None)


def test_a_profile_from_fewer_agents_stays_near_twelve_that_the_defaults_were_fitted_to():
    host = HOST.with_name("host-d")
    run = host / "plain-245/suite-12-agents"
    calibrate([file.parent for file in sorted(host.rglob("run.json")) if file.parent != run], MODEL, out="others.json")
    simulated = simulate(MODEL, like=run, profile="others.json")
    assert simulated.tasks_per_hour == pytest.approx(read_summary(run).tasks_per_hour, rel=0.1)


def test_a_decode_in_a_whole_graph_is_put_down_to_the_gpu_and_not_to_the_host():
    terms = calibrate(HOST.with_name("host-b") / "ngram3-92", MODEL).terms
    assert terms.schedule_s < 0.01 and terms.layer_s == pytest.approx(DEFAULTS.layer_s, rel=0.2)


def test_a_term_that_no_run_shows_stays_at_its_default(probed):
    terms = load_profile(probed).terms
    assert (terms.expert_skew, terms.piecewise_share) == pytest.approx((DEFAULTS.expert_skew, DEFAULTS.piecewise_share))


def test_a_slow_host_carries_over_to_another_model(tmp_path):
    calibrate(sorted(HOST.with_name("host-b").glob("*/probe-*")), MODEL, out="slow.json")
    first_token_s = [
        simulate("qwen3-8b", Load(plain=True, agents=1, prompt_tokens=600, output_tokens=1), **where).ttft_s.p50
        for where in ({"card": "h100-sxm"}, {"profile": "slow.json"})
    ]
    assert first_token_s[1] > 1.2 * first_token_s[0]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"load": Load(limit=12, agents=12)}, "requests in a step"),
        ({"vllm_flags": ["--spec-method", "mtp", "--spec-tokens", "3"]}, "draft depth 3"),
        ({"vllm_flags": ["--compilation-config", "{}"]}, "torch.compile"),
        ({"model": "qwen3-8b"}, "another model"),
    ],
)
def test_work_beyond_the_fitted_range_is_extrapolated(probed, options, reason):
    options = {"load": Load(limit=4), "like": AGENTS} | options
    summary = simulate(profile=probed, **options)
    assert summary.calibration.status == "extrapolated" and any(reason in text for text in summary.warnings)
    assert summary.calibration.error is None


def test_only_a_held_out_error_is_reported(probed, command):
    printed = command("calibrate", *PROBES, AGENTS, "--out", "both.json").out
    profile = load_profile(Path("both.json")).profile
    (fit,) = (fit for fit in profile.runs if fit.held_out_error is not None)
    blind = simulate(like=AGENTS, profile=probed).tasks_per_hour / fit.tasks_per_hour - 1
    assert fit.held_out_error == pytest.approx(blind, abs=0.015) and abs(fit.error) < abs(fit.held_out_error)
    assert simulate(like=AGENTS, profile="both.json").calibration.error == profile.error == abs(fit.held_out_error)
    assert "on 1 held-out run" in printed


@pytest.mark.parametrize("flags", [[], ["--no-async-scheduling"], ["--enforce-eager"]])
@pytest.mark.parametrize("changes", [{"launch_s": 0.002}, {"launch_s": 0.0003}, {"bandwidth_share": 0.6}])
def test_frozen_steps_foretell_what_the_simulator_gives_under_other_terms(flags, changes):
    recording = open_recorded_run(AGENTS)
    server = recording.setup(recording.model(), Hardware(CARDS["h100-sxm"]), flags).start()
    simulation, tasks = Simulation(server=server, hardware=Hardware(server.card), agents=1), recording.tasks[:3]
    timing = FrozenSteps.record(simulation, DEFAULTS, tasks, seeds=1).timing(terms := replace(DEFAULTS, **changes))
    run = simulation.run(tasks, terms=terms)
    assert (timing.wall_s, timing.joules) == pytest.approx((run.info.wall_s, run.info.joules), rel=0.015)
    # A first token waits for the next step's launch, which keeps its recorded share of that step. Eager mode shows it.
    tolerance = 0.06 if "--enforce-eager" in flags else 0.02
    assert timing.ttft_s.mean() == pytest.approx(fmean(step.ttft_s for step in run.steps), rel=tolerance)


def test_without_energy_power_stays_unfitted():
    profile = calibrate([edited(joules=None)])
    assert not profile.energy_fitted and profile.runs[0].energy_error is None
    assert profile.terms.memory_power == pytest.approx(DEFAULTS.memory_power)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": "simulated"}, "is simulated"),
        ({"status": "interrupted"}, "Not every task"),
        ({"card": "rtx-4090"}, "for one card"),
        ({"server": {"model": "qwen3-8b"}}, "for one model"),
    ],
)
def test_runs_that_do_not_belong_together_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        calibrate([PROBES[1], edited(**changes)])


def test_other_faults_are_named(probed):
    Path("notes.json").write_text("{}")
    Path("newer.json").write_bytes(msgspec.json.encode(json.loads(probed.read_text()) | {"format": 3}))
    faults = {
        "exists and is not a profile": lambda: calibrate(PROBES[:1], out="notes.json"),
        "holds none": lambda: calibrate(["nowhere"]),
        "did not run qwen3.5-9b": lambda: calibrate(PROBES[:1], "qwen3.5-9b"),
        "not on l4": lambda: simulate(like=AGENTS, profile=probed, card="l4"),
        "has format 3": lambda: simulate(like=AGENTS, profile="newer.json"),
    }
    for message, call in faults.items():
        with pytest.raises(InputError, match=message):
            call()
    assert Path("notes.json").read_text() == "{}"


def test_a_run_whose_model_has_a_served_name_takes_the_profiles(probed):
    run = HOST.with_name("host-c") / "plain-104/plain-1-streams"
    summary = simulate(like=run, profile=probed)
    assert summary.model == "qwen3.5-27b-int4"
    assert any("taken to be the profile's" in warning for warning in summary.warnings)
    with pytest.raises(InputError, match="calls its model m, which cannot be found"):
        simulate(like=run)
    planned = plan(like=run, profiles=[probed], sweep=Sweep(agents=[1], speculation=["none"]), workers=1)
    assert planned.model == "qwen3.5-27b-int4"
    assert "taken to be the profile's" in planned.warnings[0]


def test_where_the_clients_set_the_pace_the_error_is_that_of_latency():
    """The requests come a minute apart, so any terms give the right wall time."""
    folder = HOST.with_name("host-d") / "plain-245/plain-prefill"
    recording = open_recorded_run(folder)
    recording.run.workload[:] = [replace(task, arrival_s=60.0 * at) for at, task in enumerate(recording.run.workload)]
    recording.run.info.wall_s = 300.4
    case = Case.of(recording, load_model(MODEL), Hardware(CARDS["h100-sxm"]))
    quick = replace(DEFAULTS, arithmetic_share=2 * DEFAULTS.arithmetic_share, launch_s=1e-4)
    assert FrozenCase(case, quick, seeds=1).errors(quick)[0] > 0.3


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("way", [-FURTHEST, FURTHEST])
def test_a_profile_can_hold_the_furthest_corrections(card, way):
    terms = Expectation(default_terms(CARDS[card]), CORRECTIONS).at(dict.fromkeys(CORRECTIONS, way))
    assert msgspec.json.decode(msgspec.json.encode(terms), type=type(terms)) == terms
