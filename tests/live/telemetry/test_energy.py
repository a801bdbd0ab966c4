import asyncio
from dataclasses import dataclass
from time import perf_counter
from types import SimpleNamespace

import pynvml
import pytest

from loadgen import InputError, Metering
from loadgen.live.telemetry.energy import EnergyLog, NoEnergy, NvmlMeter, Reading, dcgm_meters
from tests.mock_vllm import MockVllm, Say


@dataclass
class Card:
    uuid: str
    watts: float
    utilization: int = 90
    has_counter: bool = True


@pytest.fixture
def cards(bare_machine, monkeypatch):
    """A machine whose NVML has these cards, each drawing a steady power."""
    cards = [Card("GPU-8f1c-aaaa", 50, utilization=0), Card("GPU-8b27-bbbb", 300)]

    def find(matches):
        if found := [card for index, card in enumerate(cards) if matches(index, card)]:
            return found[0]
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def millijoules(card):
        if not card.has_counter:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return 1000 * card.watts * perf_counter()

    library = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda wanted: find(lambda index, _: index == wanted),
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda _: "NVIDIA H100",
        "nvmlDeviceGetComputeRunningProcesses": lambda card: ["vllm"] * bool(card.utilization),
        "nvmlDeviceGetTotalEnergyConsumption": millijoules,
        "nvmlDeviceGetPowerUsage": lambda card: 1000 * card.watts,
        "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=card.utilization),
    }
    for name, function in library.items():
        monkeypatch.setattr(pynvml, name, function)
    return cards


def watts_of(*gpus):
    return asyncio.run(NvmlMeter(gpus).read()).watts


def energy(readings, start_s, end_s, *, refreshes_slowly=False):
    """What a log makes of readings that were taken a second apart."""

    async def read():
        return readings[now]

    log = EnergyLog(SimpleNamespace(source="meter", refreshes_slowly=refreshes_slowly, read=read))
    with asyncio.Runner() as runner:
        for now in range(len(readings)):
            runner.run(log.read(SimpleNamespace(now=lambda now=now: now)))
    return log.between(start_s, end_s)


def test_the_servers_card_is_found_or_named(cards, monkeypatch):
    assert watts_of() == 300  # the only one that runs anything
    assert (watts_of("0"), watts_of("GPU-8b27-bbbb"), watts_of("0", "1"), watts_of("1", "GPU-8b")) == (
        50,
        300,
        350,
        300,
    )
    assert (watts_of("GPU-8f"), watts_of("all")) == (50, 350)
    with pytest.raises(InputError, match="2 cards have a UUID that starts with GPU-8"):
        watts_of("GPU-8")
    with pytest.raises(NoEnergy, match="MIG slice has no meter"):
        watts_of("MIG-x")
    with pytest.raises(InputError, match=r"--gpu 7.*nvidia-smi -L"):
        watts_of("7")
    cards[0].utilization = 90
    with pytest.raises(NoEnergy, match=r"2 cards.*--gpu"):
        watts_of()
    for visible in ("1", "GPU-8b27-bbbb", "GPU-8b2"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert watts_of() == 300


def test_a_run_reports_energy_over_its_own_window(cards, measure, server):
    cards[1].has_counter = False  # sampled power is exact here, however late a reading is stamped
    server.script = lambda _: Say("42" if len(server.steps) == 1 else "41")
    summary = measure(limit=2)
    assert (summary.card, summary.energy_source) == ("NVIDIA H100", "NVML, sampled power")
    assert summary.joules == pytest.approx(300 * summary.wall_s, rel=1e-3)
    assert summary.joules_per_solved_task == summary.joules == 2 * summary.joules_per_task


def test_the_energy_counter_is_preferred(cards, measure):
    summary = measure()
    assert summary.energy_source == "NVML, energy counter"
    assert summary.joules > 0


def test_a_local_card_is_not_metered_for_a_server_elsewhere(cards, measure, monkeypatch):
    def not_ours(*_arguments, **_options):
        raise OSError

    monkeypatch.setattr("loadgen.live.telemetry.energy.socket", SimpleNamespace(getaddrinfo=not_ours, SOCK_STREAM=1))
    summary = measure()
    assert summary.joules is summary.joules_per_task is summary.mean_watts is None
    assert "on another machine" in summary.warnings[-1]


def test_an_idle_card_gives_no_energy_however_short_the_run(cards, measure):
    summary = measure(metering=Metering(gpus=["0"]))
    assert summary.joules is None
    assert "tunnel to another host" in summary.warnings[-1]


def test_only_the_window_counts():
    counter = [Reading(joules, 100, 0.9) for joules in (5000, 5100, 5400, 5700, 5800)]
    assert energy(counter, 1, 3).joules == 600
    assert energy(counter, 0.5, 3).joules == 650
    assert energy([Reading(None, watts, 0.9) for watts in (100, 300, 300, 100)], 0, 2).joules == 500


@pytest.mark.parametrize(
    ("joules", "why"), [((900, 950, 20, 70), "was reset"), ((900, 900, 900, 900), "shorter than one update")]
)
def test_a_counter_that_says_nothing_gives_no_energy(joules, why):
    with pytest.raises(NoEnergy, match=why):
        energy([Reading(value, 100, 0.9) for value in joules], 0, 3)


def test_a_long_log_is_thinned_without_losing_energy(monkeypatch):
    monkeypatch.setattr("loadgen.live.telemetry.energy.MOST_READINGS", 8)
    assert energy([Reading(time**2, 100, 0.9) for time in range(101)], 0, 100).joules == 10_000


def test_without_utilization_a_flat_power_gives_no_energy():
    with pytest.raises(NoEnergy, match="did not rise"):
        energy([Reading(60 * time, 60) for time in range(4)], 0, 3)


def test_a_slow_exporter_is_read_at_its_refreshes_and_a_short_window_gives_no_energy():
    stale = [Reading(300 * 30 * ((time + 7) // 30), 300, 0.9 * (time >= 23)) for time in range(400)]
    assert energy(stale, 0, 399, refreshes_slowly=True).joules == pytest.approx(300 * 399)
    with pytest.raises(NoEnergy, match=r"too short.*--collect-interval"):
        energy(stale[:71], 0, 70, refreshes_slowly=True)


def test_a_slow_exporters_stale_idle_power_is_left_out():
    stale = [Reading(None, 60 if time < 23 else 300 + (time + 7) // 30, 0.9) for time in range(161)]
    assert energy(stale, 0, 160, refreshes_slowly=True).joules == pytest.approx(303 * 160)


def exporter_page(seconds):
    rows = [("0", "GPU-a100", 300, f',GPU_I_ID="{slice_}"') for slice_ in range(4)] + [("1", "GPU-b100", 100, "")]
    return "".join(
        f'DCGM_FI_DEV_{name}{{gpu="{index}",UUID="{uuid}",modelName="NVIDIA A100"{more}}} {value}\n'
        for index, uuid, watts, more in rows
        for name, value in (
            ("TOTAL_ENERGY_CONSUMPTION", 1000 * watts * seconds),
            ("POWER_USAGE", watts),
            ("GPU_UTIL", 90),
        )
    )


@pytest.mark.parametrize(("gpus", "watts"), [(["all"], 400), (["0"], 300), (["GPU-b"], 100)])
def test_dcgm_counts_a_card_once_and_in_joules(gpus, watts):
    async def get(_url):
        return exporter_page(10)

    client = SimpleNamespace(get=get, endpoint=SimpleNamespace(mask=str))
    (meter,) = asyncio.run(dcgm_meters(client, ["127.0.0.1:9400"], gpus))
    assert asyncio.run(meter.read()) == Reading(10 * watts, watts, 0.9)


def test_a_run_reads_a_dcgm_exporter(measure):
    with MockVllm(metrics=lambda: exporter_page(perf_counter())) as exporter:
        summary = measure(metering=Metering(dcgm_url=exporter.url, gpus=0))
        assert (summary.card, summary.energy_source) == ("NVIDIA A100", "DCGM, energy counter")
        assert summary.joules > 0
        with pytest.raises(InputError, match="--gpu 5"):
            measure(metering=Metering(dcgm_url=exporter.url, gpus=["5"]))
        unnamed = measure(metering=Metering(dcgm_url=exporter.url))
        assert unnamed.joules is None
        assert "Name the server's cards with --gpu" in unnamed.warnings[-1]
        exporter.metrics = False
        assert "cannot be read" in measure(metering=Metering(dcgm_url=exporter.url)).warnings[-1]
