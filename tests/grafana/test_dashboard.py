import json
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.places import ROOT

GRAFANA = ROOT / "grafana"
REAL_PAGE = Path(__file__).with_name("vllm_metrics.txt")  # vLLM 0.32.0 with MTP, on an H100
DASHBOARD = json.loads((GRAFANA / "dashboards/loadgen.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
QUERIES = {(title, target["refId"]): target for title, panel in PANELS.items() for target in panel["targets"]}
VARIABLES = DASHBOARD["templating"]["list"]
LOADGEN = [sys.executable, "-m", "loadgen"]
MTP = ["--max-num-seqs", "16", "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}']
PATIENCE_S = 120


def read_yaml(name):
    return yaml.safe_load((GRAFANA / name).read_text())


def test_the_json_is_what_the_script_builds(monkeypatch):
    monkeypatch.syspath_prepend(GRAFANA)
    built = runpy.run_path(str(GRAFANA / "build_dashboard.py"))["build"]()
    assert json.loads(built) == DASHBOARD, "Run `python grafana/build_dashboard.py`."


def test_every_vllm_metric_is_on_a_real_page():
    families = text_string_to_metric_families(REAL_PAGE.read_text())
    named = set(re.findall(r"vllm:\w+", json.dumps(DASHBOARD)))
    assert len(named) == 8
    assert named <= {sample.name for family in families for sample in family.samples}


def test_it_is_tied_to_no_data_source_and_declares_its_variables():
    asking = [*PANELS.values(), *(variable for variable in VARIABLES if variable["type"] == "query")]
    assert {item["datasource"]["uid"] for item in asking} == {"${datasource}"}
    used = set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(DASHBOARD)))
    assert used == {variable["name"] for variable in VARIABLES} == {variable["id"] for variable in VARIABLES}


def test_the_plain_menu_hides_only_a_studys_plain_runs():
    (menu,) = (variable for variable in VARIABLES if variable["name"] == "plain")
    arms = ["plain", "mtp-1", "mtp-1 (plain, 8)"]
    hidden = {item["text"]: [arm for arm in arms if re.fullmatch(item["value"], arm)] for item in menu["options"]}
    assert hidden == {"hide": ["mtp-1 (plain, 8)"], "show": []}


def test_compose_stays_on_the_hosts_loopback_and_agrees_with_the_provisioning():
    prometheus, grafana = read_yaml("compose.yaml")["services"].values()
    assert prometheus["network_mode"] == grafana["network_mode"] == "host"
    assert grafana["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    (source,) = read_yaml("provisioning/datasources/prometheus.yaml")["datasources"]
    assert source["url"].startswith("http://127.0.0.1:")
    assert f"--web.listen-address={source['url'].removeprefix('http://')}" in prometheus["command"]
    assert source["jsonData"]["timeInterval"] == read_yaml("prometheus.yml")["global"]["scrape_interval"]
    (provider,) = read_yaml("provisioning/dashboards/loadgen.yaml")["providers"]
    assert f"./dashboards:{provider['options']['path']}:ro" in grafana["volumes"]
    mounted = [volume.split(":")[0] for volume in prometheus["volumes"] + grafana["volumes"] if volume[0] == "."]
    assert all((GRAFANA / path).exists() for path in mounted)


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running(command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()


def until_empty(lacking, *needed_processes):
    deadline = time.monotonic() + PATIENCE_S
    while (left := lacking()) and time.monotonic() < deadline:
        assert all(process.poll() is None for process in needed_processes)
        time.sleep(0.25)
    assert not left


class Prometheus:
    def __init__(self, port):
        self._api = f"http://127.0.0.1:{port}/api/v1"

    def ask(self, expression, *, instant=True, arm=".*", server=".*"):
        """As Grafana would. Gives each series' labels and its last value that is a number."""
        menus = {f"${menu['name']}": menu["current"]["value"] for menu in VARIABLES if menu["type"] == "custom"}
        for name, value in (menus | {"$arm": arm, "$server": server, "$__range": "30m"}).items():
            expression = expression.replace(name, value)
        now = time.time()
        path, span = ("query", {}) if instant else ("query_range", {"start": now - 60, "end": now, "step": 1})
        try:
            with build_opener(ProxyHandler({})).open(
                f"{self._api}/{path}?{urlencode({'query': expression} | span)}", timeout=PATIENCE_S
            ) as response:
                found = json.load(response)["data"]["result"]
        except URLError as error:
            if isinstance(error, HTTPError) and error.code != 503:
                pytest.fail(f"{expression}: {error.read().decode()}")
            return []  # still starting
        numbers = [[float(v) for _, v in one.get("values") or [one["value"]] if v != "NaN"] for one in found]
        return [(one["metric"], values[-1]) for one, values in zip(found, numbers, strict=True) if values]

    def legends(self, target, **choices):
        found = self.ask(target["expr"], instant=target["instant"], **choices)
        template = target["legendFormat"].replace("{{", "{").replace("}}", "}")
        return {template.format(**labels): value for labels, value in found}

    def totals(self, arm):
        stats = {title: panel["targets"][0] for title, panel in PANELS.items() if panel["type"] == "stat"}
        return {title: value for title, query in stats.items() for value in self.legends(query, arm=arm).values()}


class QuietFiles(SimpleHTTPRequestHandler):
    def translate_path(self, path):
        return str(REAL_PAGE)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """Prometheus with the shipped config, scraping loadgen, `loadgen serve` and a real vLLM's recorded page."""
    if not shutil.which("prometheus"):
        pytest.skip("needs Prometheus: apt-get install prometheus")
    folder = tmp_path_factory.mktemp("prometheus")
    with ExitStack() as stack:
        recorded = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), QuietFiles))
        Thread(target=partial(recorded.serve_forever, 0.05), daemon=True).start()
        stack.callback(recorded.shutdown)
        web_port, exporter_port, server_port = free_ports(3)
        server, real = f"127.0.0.1:{server_port}", f"127.0.0.1:{recorded.server_port}"

        config = read_yaml("prometheus.yml")
        config["global"]["scrape_interval"] = "2s"
        for job, targets in zip(
            config["scrape_configs"], ([f"127.0.0.1:{exporter_port}"], [server, real]), strict=True
        ):
            job["static_configs"] = [{"targets": targets}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        files = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
        scrape = ["prometheus", *files, f"--web.listen-address=127.0.0.1:{web_port}", "--log.level=warn"]
        serve = ["serve", "--model", "qwen3.5-27b-int4", "--card", "h100-sxm", "--speed", "20"]
        commands = scrape, [*LOADGEN, *serve, "--port", str(server_port), "--", *MTP]
        both = [stack.enter_context(running(command)) for command in commands]

        prometheus = Prometheus(web_port)
        until_empty(lambda: {server, real} - {labels["instance"] for labels, _ in prometheus.ask("up == 1")}, *both)
        run = [*LOADGEN, "run", "--url", f"http://{server}", "--metrics-port", str(exporter_port), "--json"]
        yield SimpleNamespace(prometheus=prometheus, run=run, server=server, real=real)


def test_every_panel_has_data_during_a_run(rig, tmp_path):
    legends = partial(rig.prometheus.legends, arm="watched", server=rig.server)
    with running([*rig.run, "--duration", str(PATIENCE_S), "--agents", "3", "--out", tmp_path / "watched"]) as run:
        until_empty(lambda: [name for name, target in QUERIES.items() if not legends(target)], run)
        until_empty(lambda: legends(QUERIES["Active agents", "A"]) != {"watched (simulated)": 3}, run)
        assert all("(simulated)" in legend for target in QUERIES.values() for legend in legends(target))
        for variable in VARIABLES:
            if found := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
                assert {labels[found[2]] for labels, _ in rig.prometheus.ask(found[1])} & {"watched", rig.server}


def test_a_real_servers_figures_are_labelled_measured(rig):
    assert rig.prometheus.legends(QUERIES["vLLM: KV usage", "A"], server=rig.real).keys() == {f"{rig.real} (measured)"}


def test_a_short_runs_totals_outlast_it_and_are_its_summary(rig, tmp_path):
    def run(parent, *flags):
        command = [*rig.run, "--limit", "3", "--out", tmp_path / parent / "short", *flags]
        summary = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        expected = {
            "Tasks an hour": summary["tasks_per_hour"],
            "Solved an hour": summary["solved_per_hour"],
            "Cached fraction": summary["cached_fraction"],
            "Steps with full reuse": summary["reuse"] and summary["reuse"]["full"],
            "Joules per task": summary["joules_per_task"],
            "Joules per solved task": summary["joules_per_solved_task"],
        }
        known = {title: value for title, value in expected.items() if value is not None}
        until_empty(lambda: rig.prometheus.totals("short") != pytest.approx(known, rel=1e-4))
        until_empty(lambda: rig.prometheus.ask('up{job="loadgen"} == 1'))
        assert rig.prometheus.totals("short") == pytest.approx(known, rel=1e-4)
        return known

    assert len(run("first")) == 6
    assert "Solved an hour" not in run("second", "--plain", "--workers", "2"), "left from the first of that name"
