import json
import socket

import pytest
from aiohttp import web

import loadgen
from loadgen import Endpoint, InputError, ServerError
from loadgen.core.observer import Observer
from loadgen.core.run_folder import read_run
from loadgen.core.vllm import counters
from tests.mock_vllm import refusal
from tests.warehouse import solver


class EarlyWarnings(Observer):
    """Those given before the load began."""

    def __init__(self):
        self.text, self.begun = "", False

    def begin(self, tasks, duration_s):
        self.begun = True

    def warn(self, text):
        self.text += "" if self.begun else text


def test_a_sound_server_draws_no_warning_and_names_its_own_model(measure, server, tmp_path):
    server.script, early = solver, EarlyWarnings()
    summary = measure(limit=5, observer=early)
    assert (summary.model, summary.block_size, summary.kv_cache_tokens) == ("mock", 16, 16_000)
    assert read_run(tmp_path / "run-0").info.server.version == "0.32.0"
    assert early.text == ""
    assert [warning.split(".")[0] for warning in summary.warnings] == ["Energy was not measured"]


@pytest.mark.parametrize("tail", ["/", "/v1", "/v1/", "/v1/chat/completions"])
def test_every_form_of_the_url_works_and_finds_the_metrics(measure, server, tail):
    summary = measure(server.url.removeprefix("http://") + tail, plain=True)
    assert (summary.tasks, summary.preemptions) == (1, 0)


def test_an_absent_server_is_named_plainly_and_leaves_no_folder(bare_machine, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(ServerError) as error:
            loadgen.run(url)
    assert str(error.value).startswith(f"Cannot reach {url}: Connection refused. Check --url")
    assert not list(tmp_path.iterdir())


def test_tool_calling_off_stops_a_graded_run_but_not_a_scripted_one(measure, server):
    message = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
    server.gate = lambda _, body: refusal(400, message) if "tools" in body and "tool_choice" not in body else None
    with pytest.raises(ServerError, match=r"Tool calling is off.*--enable-auto-tool-choice.*--scripted"):
        measure()
    assert measure(scripted=True).tasks == 1


@pytest.mark.parametrize(
    ("setting", "cure", "cached_fraction"),
    [
        ({"cached_count": "never"}, "--enable-prompt-tokens-details", None),
        ({"prefix_caching": False}, "--enable-prefix-caching", 0),
        ({"prefix_caching": False, "metrics": False}, "--enable-prefix-caching", 0),
    ],
)
def test_what_only_costs_a_figure_is_said_before_the_load_and_the_run_goes_on(
    measure, server, setting, cure, cached_fraction
):
    vars(server).update(setting, script=solver)
    summary = measure(observer=(early := EarlyWarnings()))
    assert cure in early.text
    assert sum(cure in warning for warning in summary.warnings) == 1
    assert (summary.solved, summary.cached_fraction) == (1, cached_fraction)


def test_an_absent_cached_count_is_a_miss_once_the_server_has_shown_that_it_reports_hits(measure, server, tmp_path):
    server.cached_count, server.script = "on_hit", solver
    assert measure().reuse.full == 1
    assert read_run(tmp_path / "run-0").steps[0].cached_tokens == 0


@pytest.mark.parametrize("metrics", [True, False])
def test_large_blocks_are_not_taken_for_a_cache_that_is_off(measure, server, metrics):
    server.block_size, server.metrics = 1600, metrics
    assert "--enable-prefix-caching" not in " ".join(measure().warnings)


def test_a_context_that_holds_no_task_is_refused(measure, server):
    server.max_model_len = 50
    with pytest.raises(ServerError, match=r"context of 50 tokens is too short.*--max-model-len"):
        measure()


def test_tasks_that_outgrow_the_context_are_foreseen_and_are_not_completed(measure, server):
    server.max_model_len = 1500
    summary = measure(tasks="database", scripted=True, observer=(early := EarlyWarnings()))
    assert "too short for about 100%" in early.text
    assert (summary.tasks, summary.too_long, summary.errored, summary.tasks_per_hour) == (0, 1, 0, 0)


def test_one_of_several_models_must_be_named(measure, server):
    server.models = ("small", "large")
    with pytest.raises(InputError, match=r"--model.*large, small"):
        measure()
    with pytest.raises(InputError, match="Did you mean large"):
        measure(Endpoint(server.url, model="larg"))
    assert measure(Endpoint(server.url, model="large")).model == "large"


def test_a_web_page_is_not_taken_for_a_server(measure, server):
    server.gate = lambda *_: web.Response(text="<html>Sign in</html>", content_type="text/html")
    with pytest.raises(ServerError, match="lists no models"):
        measure()


def test_a_server_that_refuses_vllms_own_fields_is_loaded_without_them(measure, server):
    def strict(_request, body):
        unknown = body.keys() & {"cache_salt", "chat_template_kwargs"}
        return refusal(400, f"Unrecognized request argument: {min(unknown)}") if unknown else None

    server.owner, server.gate, server.script = "other", strict, solver
    summary = measure()
    assert summary.solved == 1
    assert "refuses the field chat_template_kwargs" in " ".join(summary.warnings)


@pytest.mark.parametrize(("honours_salt", "isolation"), [(True, "cache_salt"), (False, "prompt_tag")])
def test_neither_the_warm_up_nor_an_earlier_run_warms_the_cache(measure, server, tmp_path, honours_salt, isolation):
    server.honours_salt = honours_salt
    for name in ("run-0", "run-1"):
        summary = measure(plain=True, warm_up=True)
        assert summary.cached_tokens == 0
        assert read_run(tmp_path / name).info.settings["isolation"] == isolation
        assert ("may not honour cache_salt" in " ".join(summary.warnings)) != honours_salt


def test_a_salt_that_cannot_be_checked_is_not_relied_on(measure, server):
    server.owner, server.cached_count, server.honours_salt = "other", "never", False
    for _ in range(2):
        before = server.counters[counters.CACHE_HITS]
        summary = measure(plain=True)
    assert summary.prefix_cache_hit_rate == 0 < server.counters[counters.CACHE_HITS] - before  # only the probes hit


def test_token_ids_start_cold_where_the_salt_is_dropped(measure, server, tmp_path):
    server.honours_salt, steps = False, [{"new_tokens": 64, "output_tokens": 5}] * 2
    (trace := tmp_path / "own.jsonl").write_text(json.dumps({"family": 0, "prefix_tokens": 0, "steps": steps}))
    assert [measure(trace=trace).cached_tokens for _ in range(2)] == [48, 48]  # the second step's own history


def test_the_warm_up_staggers_its_streams_and_stays_out_of_every_figure(measure, server):
    summary = measure(scripted=True, agents=6, limit=6, warm_up=True)
    warm = [body for body in server.bodies if body["cache_salt"] != server.bodies[-1]["cache_salt"] and "tools" in body]
    assert len({body["max_tokens"] for body in warm}) >= 6
    assert sum(body["messages"][-1]["role"] == "tool" for body in warm) == 6 + 3 + 2 + 1
    assert summary.steps == 12
    assert "traffic" not in " ".join(summary.warnings)


def test_long_prompts_are_warmed_up_on_fewer_streams(measure, server):
    server.prefix_caching = False
    measure(plain=True, prompt_tokens=14_000, agents=8, limit=8, warm_up=True)
    long_ones = [body for body in server.bodies if len(body["messages"][0]["content"]) > 14_000]
    assert len(long_ones) == 1 + 2 * (4 + 3 + 2 + 1) + 8  # the first check, the warm-up and the run
