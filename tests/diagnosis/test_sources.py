"""Saved pages, a watched server and a real Prometheus give the same diagnosis."""

import gzip
import json
import re
import shutil
import threading
import time
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, repeat

import pytest

import loadgen
from benchmarks.diagnosis import Planted
from benchmarks.diagnosis_prometheus import prometheus_with, samples_of
from loadgen.diagnosis.results import Headroom
from loadgen.report.diagnosis import diagnosis_document
from tests.places import RECORDINGS

QUEUEING = Planted("llama-3.1-8b", "l40s", "default", (8,), "--max-model-len 16384 --max-num-seqs 2")
PRICED = {"model": QUEUEING.model, "card": QUEUEING.card}
THRASHING = RECORDINGS / "h100-0.36-check/llama-8b-24gb/medium-8-agents"
ROOMY = RECORDINGS / "h100-0.36-fit/llama-8b-defaults/suite-8-agents"
FIXED = ["--num-gpu-blocks-override", "872"]
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="needs prometheus and promtool")

pytestmark = pytest.mark.usefixtures("bare_machine")


@cache
def pages(started):
    simulated = QUEUEING.pages(8, readings=24)
    return [re.sub(r"(_created\{.*\}) \S+", rf"\1 {started}", page) for page in simulated]


def saved(folder, texts):
    folder.mkdir()
    for number, text in enumerate(texts):
        (folder / f"{number}.txt").write_text(text)
    return folder


def causes(diagnosis):
    return [finding.cause for finding in diagnosis.findings]


@contextmanager
def serving(texts):
    """Each reading gets the next page, and then the last for ever."""
    left, asked = chain(texts, repeat(texts[-1])), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = next(left).encode() if self.path == "/metrics" else b"{}"
            self.send_response(200 if self.path == "/metrics" else 401)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_request(self, *_):
            asked.append((self.command, self.path))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_real_pages_of_a_small_cache_show_evictions_and_those_of_a_large_one_nothing():
    small = loadgen.diagnose(THRASHING, model="llama-3.1-8b", card="h100-sxm")
    assert causes(small) == ["evictions"]
    assert small.observed.cached_fraction == pytest.approx(loadgen.read_summary(THRASHING).cached_fraction, abs=0.03)
    assert 6 < small.observed.in_flight <= 8
    assert not loadgen.diagnose(ROOMY, model="llama-3.1-8b", card="h100-sxm").findings


def test_watching_sends_only_gets_and_needs_no_key():
    with serving(pages(1e9)) as (url, asked):
        diagnosis = loadgen.diagnose(url=url, duration=2)
    assert causes(diagnosis) == ["queueing"]
    assert set(asked) == {("GET", "/metrics"), ("GET", "/v1/models")}


def test_an_idle_server_is_judged_by_its_totals():
    page = (THRASHING / "metrics-after.txt.gz").read_bytes()
    with serving([gzip.decompress(page).decode()]) as (url, _):
        watched = loadgen.diagnose(url=url, duration=1)
    assert watched.period == "its totals since it started"
    assert watched.observed == loadgen.diagnose(THRASHING / "metrics-after.txt.gz").observed


@pytest.mark.parametrize(
    "rename",
    [
        lambda page: page.replace("vllm:", "ray_vllm_"),
        lambda page: page.replace("vllm:", "vllm_").replace("_total{", "{"),
        lambda page: page.replace("vllm:prefix_cache", "vllm:gpu_prefix_cache").replace(
            "vllm:kv_cache_u", "vllm:gpu_cache_u"
        ),
        lambda page: "\ufeff" + page.replace("\n", "\r\n"),
    ],
)
def test_renamed_metrics_and_windows_files_read_alike(tmp_path, rename):
    plain, renamed = saved(tmp_path / "plain", pages(1e9)), saved(tmp_path / "renamed", map(rename, pages(1e9)))
    assert loadgen.diagnose(renamed).observed == loadgen.diagnose(plain).observed


@needs_prometheus
def test_prometheus_with_two_replicas_and_a_restart_gives_what_their_pages_give(tmp_path):
    first, second, restarted = pages(1e9), pages(1e9 + 1)[:12], pages(1e9 + 9000)[:12]
    ended = time.time() - 5 * 3600
    samples = [
        (series, value, ended + 15 * place)
        for instance, texts in (("a", first), ("b", second + restarted))
        for place, text in enumerate(texts)
        for series, value in samples_of(text, instance=instance, team="ours")
    ]
    quiet_later = [
        (series, value, time.time() - 60) for series, value in samples_of(first[-1], instance="a", team="ours")
    ]
    others = [
        (series, value, ended) for series, value in samples_of(first[-1].replace("served", "other"), instance="c")
    ]
    with prometheus_with(samples + quiet_later + others) as url:
        asked = loadgen.diagnose(prometheus=url, match="team=ours", **PRICED)
        with pytest.raises(loadgen.ServerError, match="no metrics of vLLM's that match"):
            loadgen.diagnose(prometheus=url, match='{team="theirs"}')
    read = loadgen.diagnose(saved(tmp_path / "pages", first + second + restarted), **PRICED)
    assert "busiest hour" in asked.period
    assert (
        (asked.observed.replicas, asked.observed.restarts) == (read.observed.replicas, read.observed.restarts) == (2, 1)
    )
    assert causes(asked) == causes(read) == ["queueing"]
    assert asked.findings[0].change == pytest.approx(read.findings[0].change, rel=0.15)


def test_its_folder_works_with_report_and_plan(command, tmp_path):
    ended = command("diagnose", THRASHING, "--model", "llama-3.1-8b", "--card", "h100-sxm", "--out", "found", "--json")
    assert ended.json["findings"][0]["flags"]
    assert command("report", "found", "--json", "--html", "page.html", "--markdown", "page.md").json == ended.json
    assert "evicts" in (tmp_path / "page.md").read_text()
    plan = command(
        "plan", "--like", "found", "--no-search", "--no-map", "--speculation", "none", "--agents", "8", "--json"
    )
    assert any("fitted to a server's metrics" in warning for warning in plan.json["warnings"])
    assert f'"kv_cache_tokens": {ended.json["kv_cache_tokens"]}' in json.dumps(plan.json)


def test_what_needs_measured_requests_refuses_its_folder_and_the_rest_say_that_it_is_fitted(command):
    loadgen.diagnose(THRASHING, model="llama-3.1-8b", out="found")
    for arguments in (["compare", "found", "found"], ["calibrate", "found", "--out", "p.json"], ["diagnose", "found"]):
        ended = command(*arguments)
        assert ended.status == 2
        assert re.search(r"found is a( finished)? diagnosis", ended.err)
    inspected = command("inspect", "found", "--json").json
    assert inspected["token_counts"] == "estimated"
    simulated = command("simulate", "--like", "found", "--card", "h100-sxm", "--duration", "20", "--json").json
    for result in (inspected, simulated):
        assert any("fitted to a server's metrics" in warning for warning in result["warnings"])


def test_a_wrong_card_is_not_handed_on_to_plan(command, tmp_path):
    ended = command("diagnose", saved(tmp_path / "pages", pages(1e9)), *("--model", QUEUEING.model), "--card", "b200")
    assert "does not reproduce" in ended.out
    assert "plan --like" not in ended.out
    assert "--card" in command("plan", "--like", next(tmp_path.glob("runs/*"))).err


def test_a_model_that_cannot_be_found_leaves_the_findings_unpriced(tmp_path):
    diagnosis = loadgen.diagnose(saved(tmp_path / "pages", pages(1e9)), card=QUEUEING.card)
    assert causes(diagnosis) == ["queueing"]
    assert "Give --model" in diagnosis.why_unpriced


def test_only_the_flags_that_are_neither_given_nor_seen_are_called_assumed(tmp_path):
    folder = saved(tmp_path / "pages", pages(1e9))
    (assumed,) = loadgen.diagnose(folder, **PRICED).warnings
    assert "--max-num-batched-tokens" in assumed and "--max-num-seqs" not in assumed
    assert not loadgen.diagnose(folder, vllm_flags="--max-num-batched-tokens 2048", **PRICED).warnings


def test_replicas_with_unlike_caches_get_a_warning(tmp_path):
    small = [re.sub(r'kv_cache_size_tokens="\d+"', 'kv_cache_size_tokens="20000"', page) for page in pages(2e9)]
    (warning,) = loadgen.diagnose(saved(tmp_path / "pages", pages(1e9) + small)).warnings
    assert "range from 20,000" in warning


@pytest.mark.parametrize(
    ("most_agents", "change", "words"),
    [
        (7, 1.2, "but in simulation it is overloaded with its present flags: 7 agents would finish 120% more"),
        (7, -0.3, "down to 7 agents to keep later steps' first token within 10 s at p95, and would then finish 30% f"),
        (14, -0.02, "is full with about 16 agents"),
        (32, 0.5, "and in simulation it can go from about 16 to 32 agents and finish 50% more"),
    ],
)
def test_the_verdict_says_which_way_the_load_should_go(most_agents, change, words):
    diagnosis = loadgen.diagnose(ROOMY)
    diagnosis.headroom = Headroom(max_ttft=10, agents=16, most_agents=most_agents, change=change)
    document = diagnosis_document(diagnosis)
    assert words in document.verdict
    assert f"judged by {diagnosis.period}" in document.subtitle


def test_requests_in_flight_are_called_measured_only_where_the_gauges_were_read(tmp_path):
    loadgen.diagnose(THRASHING, out="totals")
    loadgen.diagnose(saved(tmp_path / "pages", pages(1e9)), out="gauges")
    assert "In flight (estimated)" in (tmp_path / "totals/report.html").read_text()
    assert "In flight (measured)" in (tmp_path / "gauges/report.html").read_text()


def test_a_plan_that_frees_a_fixed_cache_says_so_first(command):
    loadgen.diagnose(THRASHING, model="llama-3.1-8b", card="h100-sxm", vllm_flags=FIXED, out="found")
    plan = ["plan", "--like", "found", "--no-search", "--no-map", "--speculation", "none", "--agents", "2"]
    assert command(*plan).out.startswith("Take `--num-gpu-blocks-override` off your line")
    assert command(*plan, "--", *FIXED).out.startswith("With your flags")


def test_a_healthy_server_gets_one_sentence(command):
    ended = command("diagnose", ROOMY, "--model", "llama-3.1-8b", "--card", "h100-sxm")
    assert (ended.status, ended.err) == (0, "")
    assert ended.out.strip().endswith(".") and ended.out.count(". ") + ended.out.count(".\n") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "one source"),
        (["page", "--url", "localhost:1"], "one source"),
        (["page"], "no metric of vLLM's"),
        (["page", "--since", "1h"], "--prometheus"),
        (["--prometheus", "localhost:1", "--since", "yesterday"], "such as 30m"),
        (["--prometheus", "localhost:1", "--match", 'a="b"} or up{a="b"'], "--match takes labels"),
        (["two"], "2 models"),
        (["unused"], "has had 0 since it started"),
        (["--url", "127.0.0.1:1", "--card", "rtx-4091"], "rtx-4091"),
    ],
)
def test_bad_input_names_its_cause(command, tmp_path, arguments, cause):
    (tmp_path / "page").write_text("up 1\n")
    saved(tmp_path / "two", [pages(1e9)[-1], pages(2e9)[-1].replace("served", "other")])
    (tmp_path / "unused").write_text(re.sub(r"\} \S+", "} 0", pages(1e9)[-1]))
    ended = command("diagnose", *arguments)
    assert ended.status == 2
    assert cause in " ".join(ended.err.split())
