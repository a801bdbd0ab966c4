import asyncio
import json

import pytest

from loadgen import Endpoint, Load, Sampling
from loadgen.live.http.dialect import Dialect
from loadgen.live.http.failure import http_failure
from loadgen.live.preflight.template_check import template_warnings
from loadgen.workload.sources import make_workload
from tests.workload.traces.samples import RECORDS, dialogue, requests_of, workload_of


class Tokenizer:
    """A client whose server has only /tokenize, with a token a byte."""

    endpoint = Endpoint("http://127.0.0.1")

    def __init__(self, template, generation_prompt="<assistant>", without=""):
        self.template, self.endings, self.calls = template, (without, generation_prompt), 0

    async def post(self, url, body):
        self.calls += 1
        text = self.template(body["messages"]) + self.endings[body.get("add_generation_prompt", True)]
        return json.dumps({"tokens": list(text.encode())})


def appends(messages):
    return "".join(f"<{m['role']}>{m.get('reasoning', '')}{m['content']}" for m in messages)


def drops_old_reasoning(messages):
    question = max(index for index, message in enumerate(messages) if message["role"] == "user")
    return appends([m | {"reasoning": ""} for m in messages[:question]] + messages[question:])


def keeps_only_the_newest_result(messages):
    return appends([m | {"content": ""} if m["role"] == "tool" else m for m in messages[:-1]] + messages[-1:])


def check(client, workload):
    return asyncio.run(template_warnings(client, Dialect(model="m", sampling=Sampling()), workload))


def test_a_rewrite_is_found_where_the_workload_meets_it(tmp_path):
    (warning,) = check(Tokenizer(drops_old_reasoning), workload_of(tmp_path, RECORDS["mlperf"]))
    assert "rewrites earlier turns" in warning
    assert check(Tokenizer(drops_old_reasoning), workload_of(tmp_path, RECORDS["conversations"])) == []


@pytest.mark.parametrize("scripted", [False, True])
def test_the_suite_is_checked_too(scripted):
    suite = make_workload(Load(tasks="database", limit=1, scripted=scripted))
    assert check(Tokenizer(keeps_only_the_newest_result), suite) and not check(Tokenizer(appends), suite)


def test_what_ends_a_prompt_is_no_rewrite(tmp_path):
    client = Tokenizer(appends, generation_prompt="<assistant><think>", without="[end of text]")
    assert check(client, workload_of(tmp_path, RECORDS["mlperf"])) == [] and client.calls


def test_the_workloads_own_cut_is_not_blamed_on_the_template(tmp_path):
    log = requests_of(dialogue("a"))
    del log[2]["messages"][0]
    assert check(Tokenizer(appends), workload_of(tmp_path, log)) == []


def test_token_ids_have_no_template(tmp_path):
    client = Tokenizer(appends)
    assert check(client, workload_of(tmp_path, RECORDS["workload"])) == [] and not client.calls


@pytest.mark.parametrize(("status", "warnings"), [(404, 0), (500, 1)])
def test_a_failing_route_never_stops_the_run(tmp_path, status, warnings):
    def refuses(messages):
        raise http_failure(status, "no", "")

    assert len(check(Tokenizer(refuses), workload_of(tmp_path, RECORDS["mlperf"]))) == warnings
