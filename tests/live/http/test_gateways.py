import base64
import json
import ssl

import pytest
import trustme

from loadgen import Endpoint, InputError, ServerError
from tests.mock_vllm import MockVllm, Raw, Say, event, refusal
from tests.warehouse import FAMILY, solver

KEY = "sk-0123456789abcdef"


def test_the_key_comes_from_the_environment(measure, server, monkeypatch):
    server.api_key = KEY
    with pytest.raises(ServerError, match=r"wants an API key.*VLLM_API_KEY or OPENAI_API_KEY"):
        measure()
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-wrong-one")
    with pytest.raises(ServerError, match="refused the API key") as error:
        measure()
    assert "wrong-one" not in str(error.value)
    monkeypatch.setenv("TEAM_KEY", KEY + "\n")
    assert measure(Endpoint(server.url, api_key_env="TEAM_KEY")).tasks == 1


def test_a_key_given_in_place_of_its_name_is_not_repeated(measure, server):
    with pytest.raises(InputError, match="takes a name, not a key") as error:
        measure(Endpoint(server.url, api_key_env=KEY))
    assert KEY not in str(error.value)


def test_a_private_certificate_needs_its_ca_file(measure, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with MockVllm(tls=tls) as secure:
        with pytest.raises(ServerError, match=r"is not trusted.*--ca-file") as error:
            measure(secure.url)
        assert "ssl:" not in str(error.value)
        with pytest.raises(InputError, match="--ca-file"):
            measure(Endpoint(secure.url, ca_file=tmp_path / "absent.pem"))
        assert measure(Endpoint(secure.url, ca_file=tmp_path / "ca.pem")).tasks == 1


def test_a_429_is_its_own_kind_and_is_not_retried(measure, server):
    server.script = lambda _: refusal(429, "Slow down", **{"Retry-After": "0"}) if len(server.steps) % 2 else Say()
    summary = measure(limit=6)
    assert (summary.tasks, summary.errored, summary.errors) == (3, 3, {"rate_limited": 3})
    assert len(server.steps) == 6
    assert "Lower --agents" in summary.warnings[0]


def test_a_gateway_that_hides_the_models_and_metrics_costs_only_their_figures(measure, server):
    server.gate = lambda request, _: None if request.path == "/v1/chat/completions" else refusal(403, "Forbidden")
    server.script = solver
    summary = measure(Endpoint(server.url, model="mock"))
    assert summary.solved == 1
    assert summary.cached_fraction > 0
    assert summary.preemptions is summary.kv_cache_tokens is summary.reuse is summary.running is None
    assert "--metrics-url" in " ".join(summary.warnings)
    assert measure(Endpoint(server.url, model="mock", block_size=16)).reuse.full == 1


def test_metrics_elsewhere_are_read_and_get_no_key(measure, server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    server.metrics = False
    with MockVllm(metrics=server.metrics_page) as behind:
        summary = measure(Endpoint(server.url, metrics_url=behind.url, headers={"X-Team": "blue"}))
    assert (summary.kv_cache_tokens, summary.preemptions) == (16_000, 0)
    assert not any(request.headers.keys() & {"Authorization", "X-Team"} for request in behind.requests)
    assert all(request.headers["X-Team"] == "blue" for request in server.requests)


def test_other_work_than_was_asked_gives_no_rate_of_tasks(measure, server):
    server.script = lambda _: Say(tokens=1)
    summary = measure(scripted=True)
    assert (summary.tasks, summary.tasks_per_hour, summary.task_s) == (1, None, None)
    assert "ignored the forced output length on 2 of 2 steps" in " ".join(summary.warnings)


def test_a_lone_surrogate_in_a_reply_a_call_or_an_error_is_only_text(command, server):
    half = "\ud83d"
    answers = [
        Say(calls=[("count_stock", json.dumps({"item": half})), (half, half)], reasoning={"reasoning": half}),
        Say(f"42 {half}"),
        refusal(500, f"No {half} here"),
        Raw([event(error={"message": f"Not {half} here"})]),
    ]
    server.script = lambda _: answers[len(server.steps) - 1]
    flags = ("--tasks", FAMILY, "--limit", 3, "--agents", 1, "--no-warm-up", "--out", "run", "--json")
    ended = command("run", "--url", server.url, *flags)
    assert (ended.json["tasks"], ended.json["errors"]) == (1, {"http_5xx": 1, "stream_error": 1})
    assert "HTTP 500: No here" in ended.err
    assert command("report", "run", "--html", "page.html").status == 0


@pytest.mark.parametrize("user", ["", "someone:url-password@"])
def test_no_secret_is_saved_or_printed_even_where_the_server_echoes_it(command, server, monkeypatch, tmp_path, user):
    def echo(body):
        field = {"user_token": body["user_token"]}
        text = f"{list(server.requests[-1].headers.values())} {field}".replace("Bearer", "")
        return [refusal(500, text), Raw([event(error={"message": text})]), Say()][len(server.steps) - 1]

    monkeypatch.setenv("VLLM_API_KEY", KEY)
    server.script = echo
    ended = command(
        *("run", "--url", server.url.replace("//", f"//{user}"), "--tasks", FAMILY, "--limit", 3, "--no-warm-up"),
        *("--header", "X-Gate: header-value", "--extra-body", '{"user_token": "body-value"}'),
        *("--metrics-url", f"{server.url}/absent?api_key=query-value"),
        *("--", "--api-key", "flag-value", "--hf-token=hub-value", "--max-num-seqs", 8),
    )
    everything = ended.out + ended.err + "".join(path.read_text() for path in tmp_path.glob("runs/*/*"))
    assert all(kept in everything for kept in ("http_5xx", "stream_error", "--max-num-seqs", "X-Gate"))
    basic = base64.b64encode(b"someone:url-password").decode()
    secrets = (KEY, "url-password", basic, "header-value", "body-value", "query-value", "flag-value", "hub-value")
    assert [secret for secret in secrets if secret in everything] == []
