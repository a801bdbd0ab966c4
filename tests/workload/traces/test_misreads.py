"""Logs as gateways and SDKs really write them. Each is a clean log with one habit, so its right figures are known."""

from collections import OrderedDict
from copy import deepcopy
from datetime import UTC, datetime
from itertools import takewhile
from random import Random

import pytest

from loadgen import InputError, Load, inspect_trace
from loadgen.workload.conversation import Reply
from loadgen.workload.sources import make_workload
from loadgen.workload.traces.readers import request_log
from tests.workload.traces.samples import LOGS, say, sent, warned, words, write

NOON = 1_772_452_800


def chat(name, start=0, steps=4, system=600, ask=100, reply=40, hits=False, model="m"):
    """One conversation's records. A word is a token, a message adds four, a call takes 2 s and a wait 3 s."""
    messages, prompt, before, rows = [say("system", words("system", system))], system + 4, 0, []
    for step in range(steps):
        messages, prompt = [*messages, say("user", words(f"{name} {step}", ask))], prompt + ask + 4
        said = say("assistant", words(f"{name} {step} reply", reply))
        response = {"id": f"{name}-{step}", "choices": [{"message": said}], "usage": usage(prompt, reply, before, hits)}
        request = {"model": model, "messages": deepcopy(messages)}
        rows.append({"timestamp": NOON + start + 5 * step, "latency_s": 2, "request": request, "response": response})
        messages, before, prompt = [*messages, said], prompt, prompt + reply + 4
    return rows


def chats(count=3, apart_s=100, ask=100, **more):
    return [row for n in range(count) for row in chat(f"c{n}", apart_s * n, ask=ask + 16 * n, **more)]


def usage(prompt, output, held, hits=True):
    details = {"prompt_tokens_details": {"cached_tokens": held // 16 * 16}} if hits else {}
    return {"prompt_tokens": prompt, "completion_tokens": output} | details


def hit(row, tokens):
    row["response"]["usage"]["prompt_tokens_details"] = {"cached_tokens": tokens // 16 * 16}


def spend(start, prompt, held=None, session=None, seconds=2, output=80):
    """A row of LiteLLM's spend log, which has no text."""
    times = {
        key: datetime.fromtimestamp(NOON + s, UTC).isoformat()
        for key, s in (("startTime", start), ("endTime", start + seconds))
    }
    row = {"request_id": f"{start}-{prompt}", "call_type": "acompletion", "session_id": session, **times}
    counts = usage(prompt, output, held or 0, held is not None)
    return row | {"prompt_tokens": prompt, "completion_tokens": output, "metadata": {"usage_object": counts}}


def session(name, start, first, held=0, steps=4, growth=800):
    helds = [held, *range(first, first + growth * (steps - 1), growth)]
    return [spend(start + 10 * step, first + growth * step, helds[step], name) for step in range(steps)]


@pytest.fixture
def read(tmp_path):
    return lambda rows, **options: inspect_trace(write(tmp_path, rows), agents=8, **options)


def totals(found):
    return found.tasks, found.steps, found.prompt_tokens, found.output_tokens, found.delay_s


def causes(found):
    return [miss.cause for miss in found.server_misses]


def test_a_clean_log_has_nothing_to_warn_of(read):
    for rows in (chats(hits=True), session("a", 0, 3000) + session("b", 50, 3100, 2000)):
        found = read(rows)
        assert (found.warnings[1:], found.misses, found.server_misses) == ([], [], [])


def counted(prompt, cached, output, written=0):
    """The same call, as each writer counts it. 900 tokens of its output were reasoning."""
    new, shown = prompt - cached, output - 900
    openai = {"prompt_tokens": prompt, "prompt_tokens_details": {"cached_tokens": cached}}
    anthropic = {"cache_read_input_tokens": cached, "output_tokens": output}
    reasoning = {"completion_tokens_details": {"reasoning_tokens": 900}}
    return {
        "reasoning within": openai | reasoning | {"completion_tokens": output, "total_tokens": prompt + output},
        "reasoning beside": openai | reasoning | {"completion_tokens": shown, "total_tokens": prompt + output},
        "reasoning only in the total": openai | {"completion_tokens": shown, "total_tokens": prompt + output},
        "cached beside": anthropic | {"prompt_tokens": new},
        "cached beside, as details": openai | {"prompt_tokens": new, "completion_tokens": output},
        "both beside": openai
        | reasoning
        | {"prompt_tokens": new, "completion_tokens": shown, "total_tokens": prompt + output},
        "written beside too": anthropic | {"prompt_tokens": 3, "cache_creation_input_tokens": new - 3},
        "only written beside": openai
        | anthropic
        | {"prompt_tokens": cached + 3, "cache_creation_input_tokens": new - 3},
        "Anthropic": anthropic | {"input_tokens": new},
        "Anthropic, cached within": anthropic | {"input_tokens": prompt},
        "Bedrock": {"inputTokens": new, "cacheReadInputTokens": cached, "outputTokens": output},
        "AI SDK": {"inputTokens": prompt, "cachedInputTokens": cached, "outputTokens": output, "reasoningTokens": 900},
        "Gemini": {
            "promptTokenCount": prompt,
            "cachedContentTokenCount": cached,
            "candidatesTokenCount": shown,
            "thoughtsTokenCount": 900,
            "totalTokenCount": prompt + output,
        },
    }


@pytest.mark.parametrize("writer", counted(0, 0, 0))
@pytest.mark.parametrize(("system", "output"), [(100, 2000), (5000, 940)])
def test_each_way_of_counting_gives_the_same_tokens(read, writer, system, output):
    clean, rows = chats(hits=True, system=system, ask=400, steps=5), []
    for row in clean:
        counts = row["response"]["usage"]
        counts["completion_tokens"] = output
        written = counted(counts["prompt_tokens"], counts["prompt_tokens_details"]["cached_tokens"], output)[writer]
        rows.append(row | {"response": row["response"] | {"usage": written}})
    found, right = read(rows), read(clean)
    assert (totals(found), found.recorded_cached_fraction) == (totals(right), right.recorded_cached_fraction)


@pytest.mark.parametrize("logged", [True, False])
def test_a_streams_opening_count_is_not_the_replys_length(read, logged):
    rows = chats(reply=900)
    for row in rows:
        row["response"]["usage"]["completion_tokens"] = 1
        row["response"]["choices"] *= logged
    assert read(rows).output_per_step.p50 == pytest.approx(900, rel=0.1)


def test_nor_is_it_in_claude_codes_files(read):
    lines = []
    for step in range(5):
        counts = {"input_tokens": 3, "cache_read_input_tokens": 15_000 + 940 * step, "output_tokens": 1}
        for block in ({"type": "thinking", "thinking": words(step, 300)}, {"type": "text", "text": words(-step, 600)}):
            said = say("assistant", [block], id=f"m{step}", stop_reason=None, usage=counts)
            lines.append({"type": "assistant", "sessionId": "s", "timestamp": NOON + 30 * step, "message": said})
    assert read(lines).output_tokens == pytest.approx(4500, rel=0.1)


@pytest.mark.parametrize(
    "failure",
    [
        {"response": {"object": "error", "message": "Overloaded.", "code": 503}},
        {"response": {"detail": "Not authenticated"}},
        {"response": {"choices": [{"message": say("assistant", "Hal"), "finish_reason": "error"}]}},
        {"response": "<html>502 Bad Gateway</html>"},
        {"response": None},
        {"response": None, "status": "timeout"},
    ],
)
def test_a_failed_attempt_is_no_step(read, failure):
    rows = chats()
    failed = [row | {"timestamp": row["timestamp"] - 1, "latency_s": 0.1} | failure for row in rows[2::4]]
    assert totals(read(rows + failed)) == totals(read(rows))


def test_a_reply_that_was_generated_again_does_not_split_its_task(read):
    rows = chat("a", steps=5)
    dropped = deepcopy(rows[2]) | {"timestamp": rows[2]["timestamp"] - 2, "latency_s": 1}
    dropped["response"] |= {"id": "other", "choices": [{"message": say("assistant", "Something else.")}]}
    assert totals(read([*rows, dropped]))[:2] == (1, 6)


@pytest.mark.parametrize("answer", [{"choices": [{"message": say("assistant", "pong")}], "usage": usage(9, 1, 0)}, {}])
def test_health_checks_are_no_steps(read, answer):
    ping = {"request": {"messages": [say("user", "ping")], "max_tokens": 1}, "response": answer, "latency_s": 0.1}
    found = read(chats() + [ping | {"timestamp": NOON + 30 * n} for n in range(20)])
    assert totals(found) == totals(read(chats())) and warned(found, "health checks")


@pytest.mark.parametrize("name", ["health", None])
def test_nor_are_they_without_text(read, name):
    rows = session("a", 0, 3000) + session("b", 9, 3100)
    assert totals(read(rows + [spend(30 * n, 12, 0, name, output=3) for n in range(20)])) == totals(read(rows))


def test_nor_are_those_that_carry_a_number(read):
    pings = [{"timestamp": NOON + n, "messages": [say("user", f"ping {n}")], "usage": usage(9, 1, 0)} for n in range(9)]
    assert totals(read(chats() + pings)) == totals(read(chats()))


@pytest.mark.parametrize("named", [True, False])
def test_a_logger_may_keep_only_the_newest_message(read, named):
    rows = chats(hits=True, system=2000)
    clean = read(rows)
    for row in rows:
        row["request"]["messages"][:-1], row["session_id"] = [], row["response"]["id"][:2] if named else None
    found = read(rows)
    assert totals(found) == totals(clean)
    assert found.best_cached_fraction == pytest.approx(clean.recorded_cached_fraction, abs=0.01)


@pytest.mark.parametrize("room", [20_000, 5000])
def test_a_cache_that_really_evicts_is_told_as_one(read, room):
    rng, rows, cache = Random(1), [], OrderedDict()
    for number in range(16):
        second = rng.uniform(0, 60)
        for row in chat(number, steps=8, ask=rng.randrange(200, 600), system=12):
            second += 2 + rng.expovariate(1 / 8)
            rows.append((NOON + second, number, row))
    for second, number, row in sorted(rows):
        blocks = [(number, place) for place in range(row["response"]["usage"]["prompt_tokens"] // 16)]
        hit(row, 16 * len(list(takewhile(cache.__contains__, blocks))))
        row["timestamp"] = second
        for block in reversed(blocks):
            cache[block] = cache.pop(block, None)
        while 16 * len(cache) > room:
            cache.popitem(last=False)
    first, *others = read([row for *_, row in rows]).server_misses
    assert first.cause == "eviction" and first.lost_tokens > 10 * sum(miss.lost_tokens for miss in others)


def test_a_job_that_repeats_a_long_request_is_many_tasks(read):
    found = read([chat("job")[0] | {"timestamp": NOON + 600 * n} for n in range(5)])
    assert (found.tasks, found.delay_s) == (5, 0)


def test_rows_that_two_exports_hold_count_once_though_their_cost_differs(read):
    rows = session("a", 0, 3000) + session("b", 9, 3100)
    assert totals(read(rows + [row | {"spend": 0.1} for row in rows[2:6]])) == totals(read(rows))


def test_calls_side_by_side_do_not_extend_one_another(read):
    rows = [
        spend(200 * s + n / 100, 5000 + 37 * n, 496 * bool(s or n), f"s{s}", 20) for s in range(3) for n in range(12)
    ]
    found = read(rows)
    assert (found.tasks, found.steps) == (36, 36)
    assert found.best_cached_fraction == found.recorded_cached_fraction


def test_two_agents_under_one_session_id_stay_two(read):
    found = read(session("s", 0, 3000, steps=8) + session("s", 0.5, 3300, steps=8))
    assert (found.tasks, found.steps_per_task.max, found.server_misses, found.delay_s) == (2, 8, [], 2 * 7 * 8)


def test_samples_of_one_step_are_not_its_retries(read):
    rows = chat("a", steps=3)
    samples = [rows[1] | {"timestamp": rows[1]["timestamp"] + n / 100, "request_id": n} for n in (1, 2, 3)]
    found = read(rows + samples)
    assert (found.steps, found.steps_per_task.max) == (6, 3)


@pytest.mark.parametrize("steps", [1, 3])
def test_each_choice_is_a_sequence_of_its_own(read, steps):
    rows, clean = chat("a", steps=steps), read(chat("a", steps=steps))
    for row in rows:
        row["request"]["n"], row["response"]["usage"]["completion_tokens"] = 8, 8 * 40
    found = read(rows)
    assert (found.longest_context.max, found.output_tokens) == (clean.longest_context.max, 8 * clean.output_tokens)


@pytest.mark.parametrize("named", [lambda row: None, lambda row: row["request_id"]], ids=["none", "made up"])
def test_rows_without_sessions_are_joined_by_their_hits(read, named):
    rows = [row for n in range(6) for row in session(f"s{n}", 3 * n, 4000 + 170 * n, steps=8, growth=1500)]
    found = read([row | {"session_id": named(row)} for row in rows])
    assert totals(found) == totals(read(rows)) and warned(found, "session id")


def test_a_shared_system_prompt_joins_nothing(read):
    found = read([spend(5 * n, 2010 + n, 2000) for n in range(30)])
    assert found.tasks == 30 and warned(found, "session id")


@pytest.mark.parametrize("fresh", [0, 4])
def test_the_histories_of_sessions_under_way_are_their_own(read, fresh):
    rows = [row for n in range(8) for row in session(f"old{n}", 2 * n, 34_000 + 4000 * n, 33_200 + 4000 * n)]
    found = read(rows + [row for n in range(fresh) for row in session(f"new{n}", 300 + n, 2600, 2000)])
    alone = sum(34_000 + 4000 * n + 2400 + 80 for n in range(8))
    assert found.kv_tokens[0].peak == alone - 7 * 2000 * bool(fresh) and warned(found, "under way")


def stored(linked, history=0):
    rows = []
    for number, step in ((number, step) for number in range(3) for step in range(6)):
        request = {"instructions": words("system", 100), "input": words(f"{number} {step}", 400)} | linked(number, step)
        said = {"type": "message", "role": "assistant", "content": words(f"{number} {step} reply", 40)}
        counts = {"input_tokens": history + 511 + 448 * step, "output_tokens": 40}
        response = {"id": f"r{number}-{step}", "output": [said], "usage": counts}
        rows.append({"timestamp": NOON + number + 15 * step, "latency_s": 2, "request": request, "response": response})
    return Random(0).sample(rows, len(rows))


@pytest.mark.parametrize("history", [0, 30_000])
@pytest.mark.parametrize(
    "linked",
    [
        lambda number, step: {"conversation": f"conv{number}"},
        lambda number, step: {"conversation": {"id": f"conv{number}"}},
        lambda number, step: {"previous_response_id": f"r{number}-{step - 1}"},
    ],
)
def test_a_history_that_the_server_stores_is_part_of_each_prompt(read, linked, history):
    found = read(stored(linked, history))
    assert (found.tasks, found.steps) == (3, 18) and found.best_cached_fraction > 0.65
    assert found.kv_tokens[0].peak > 8 * (history + 2600)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    "hide",
    [lambda text: "[REDACTED]", lambda text: f"<{len(text)} chars omitted>", lambda text: "", lambda text: "private"],
)
def test_placeholders_are_no_evidence_of_sharing(read, hide, named):
    rows = chats(8, apart_s=7, ask=1500, steps=6, system=20)
    clean = read(rows)
    for row in rows:
        row["session_id"] = row["response"]["id"][:2] if named else None
        for message in [*row["request"]["messages"], row["response"]["choices"][0]["message"]]:
            message["content"] = hide(message["content"])
    found = read(rows)
    assert totals(found)[:4] == totals(clean)[:4]
    assert found.kv_tokens[0].peak == pytest.approx(clean.kv_tokens[0].peak, rel=0.05 if named else 0.15)


@pytest.mark.parametrize("unset", ["1970-01-01T00:00:00Z", "0001-01-01T00:00:00Z", "9999-12-31T00:00:00Z", 0])
@pytest.mark.parametrize("place", [0, 2])
def test_a_time_that_was_never_set_is_missing(read, unset, place):
    rows = session("a", 0, 3000) + session("b", 9, 3100)
    rows.insert(0, rows.pop(place) | {"startTime": unset, "endTime": unset})
    found = read(rows)
    assert (found.tasks, found.cut_steps, found.delay_s) == (2, 0, 8 * (4 if place else 5))


def test_an_arrival_that_was_never_set_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text(
        (LOGS / "azure-llm-inference.csv").read_text().replace("2026-03-02", "1970-01-01", 1)
    )
    with pytest.raises(InputError, match="line 2: its time lies decades"):
        inspect_trace(tmp_path / "t.csv")


def test_two_models_are_named_and_one_can_be_chosen(read):
    rows = chats(model="hosted_vllm/coder") + [chat(f"t{n}", n, 1, 60, model="titles")[0] for n in range(5)]
    assert warned(read(rows), "coder (12), titles (5)")
    assert totals(read(rows, trace_model="coder")) == totals(read(chats()))
    with pytest.raises(InputError, match=r"no call to code\. .* coder"):
        read(rows, trace_model="code")


@pytest.mark.parametrize("hits", [True, False])
def test_a_server_caches_its_own_replies(read, tmp_path, hits):
    rows = chats(system=300, ask=60, reply=1500)
    for before, row in zip([None, *rows], rows, strict=False) if hits else ():
        hit(row, before["response"]["usage"]["prompt_tokens"] + 1499 if len(row["request"]["messages"]) > 2 else 0)
    found = read(rows, out=tmp_path / "saved.jsonl")
    assert 0.94 < found.best_cached_fraction < 0.97 and not warned(found, "disagrees")
    assert inspect_trace(tmp_path / "saved.jsonl").best_cached_fraction == found.best_cached_fraction
    replay = make_workload(Load(trace=tmp_path / "trace.jsonl", limit=1)).open(0)
    first, second, *_ = sent(replay, lambda request: Reply(token_ids=[7] * 1500))
    assert second.token_ids[: len(first.token_ids) + 1500] == first.token_ids + [7] * 1500


def test_and_so_it_does_where_the_log_has_no_text(read):
    found = read([spend(30 * n, 400 + 1600 * n, max(0, 1600 * n + 299), "s", output=1500) for n in range(5)])
    assert found.best_cached_fraction == pytest.approx(found.recorded_cached_fraction, abs=0.02)


@pytest.mark.parametrize(
    ("name", "before", "after", "cause"),
    [
        ("model", "small", "large", "model_changed"),
        ("reasoning_effort", "low", "high", "setting_changed"),
        ("chat_template_kwargs", None, {"enable_thinking": False}, "setting_changed"),
    ],
)
def test_a_setting_that_changes_is_blamed_only_where_the_hits_agree(read, name, before, after, cause):
    rows = chats(hits=True, steps=6)
    for place, row in enumerate(rows):
        row["request"][name] = before if place % 6 < 4 else after
    assert causes(read(rows)) == []
    for row in rows[4::6]:
        hit(row, 48)
    found = read(rows)
    assert causes(found) == [cause] and name in found.server_misses[0].what


@pytest.mark.parametrize("stand_in", [[], [{"type": "text", "text": "[image removed]"}]])
def test_dropped_screenshots_are_the_clients_doing(read, stand_in):
    rows = chat("a", steps=7, ask=200, hits=True)
    for step, row in enumerate(rows):
        for place, message in enumerate(row["request"]["messages"][1::2]):
            image = [{"type": "image_url", "image_url": {"url": f"data:{place}"}}]
            message["content"] = [
                {"type": "text", "text": message["content"]},
                *(image if place > step - 3 else stand_in),
            ]
        hit(row, 560 + 248 * (step - 2) if step > 2 else (560 + 1248 * step) * bool(step))
        row["response"]["usage"]["prompt_tokens"] += 1000 * min(3, step + 1)
    found = read(rows)
    assert "images" in found.misses[0].what and causes(found) == []
    assert found.best_cached_fraction == pytest.approx(found.recorded_cached_fraction, abs=0.02)


@pytest.mark.parametrize("own_message", [True, False])
def test_every_place_in_which_the_system_prompt_changes_is_shown(read, own_message):
    rows = chat("a", steps=6)
    for step, row in enumerate(rows):
        messages, credits = row["request"]["messages"], f"credits_left={900 - step // 3}"
        messages[0]["content"] = f"clock=09:1{step} {messages[0]['content']} " + credits * (not own_message)
        messages[1:1] = [say("system", credits)] * own_message
    (miss,) = read(rows).misses
    assert "clock" in miss.before and ["credits_left=899" in after for _, after in miss.other_places] == [True]


def test_a_miss_after_a_long_pause_is_an_eviction(read):
    rows = chats(hits=True, steps=6, apart_s=5000)
    for place, row in enumerate(rows):
        row["timestamp"] += 900 * (place % 6 >= 4)
    for row in rows[4::6]:
        hit(row, 0)
    assert causes(read(rows)) == ["eviction"]


def test_so_is_one_after_more_traffic_than_any_hit_survived(read):
    rows = chat("a", steps=6, hits=True)
    hit(rows[4], 0)
    assert causes(read(rows)) == ["unexplained"]
    burst = [chat(f"b{n}", 18, 1, ask=2000, hits=True)[0] for n in range(10)]
    assert causes(read(rows + burst)) == ["eviction"]


def test_misses_that_follow_no_pattern_are_unexplained_and_the_reading_is_doubted(read):
    rows = chats(6, apart_s=0.5, hits=True, steps=9)
    for row in Random(0).sample(rows, 12):
        hit(row, 0)
    found = read(rows)
    assert causes(found) == ["unexplained"] and warned(found, "did not find")


def test_hits_beyond_what_the_log_shows_cast_doubt_on_it(read):
    assert warned(read(session("a", 0, 3000, steps=12)[::4] + session("b", 0, 3100)[:2]), "Calls may be missing")


def test_a_template_that_drops_reasoning_is_no_eviction(read):
    rows = chat("a", steps=6, hits=True, reply=300)
    for step, row in enumerate(rows):
        for place, message in enumerate(row["request"]["messages"][2:], 2):
            if message["role"] == "assistant":
                message["reasoning"], message["content"] = message["content"], ""
            elif place != 9:
                message["role"] = "tool"
        hit(row, 708) if step == 4 else None
    assert causes(read(rows)) == ["template"]


def apart(rows):
    """Each request and each response on a line of its own."""
    for row in rows:
        stamp = {"request_id": row["response"]["id"], "timestamp": row["timestamp"]}
        yield stamp | {"request": row["request"]}
        yield stamp | {"timestamp": row["timestamp"] + 2, "response": row["response"]}


def test_a_response_on_a_line_of_its_own_belongs_to_its_request(read):
    rows = chats(apart_s=1, hits=True)
    found = read(sorted(apart(rows), key=lambda line: line["timestamp"]))
    assert (totals(found), found.warnings) == (totals(read(rows)), [])


def test_one_that_comes_too_late_is_no_second_call(read, monkeypatch):
    monkeypatch.setattr(request_log, "MOST_AWAITED", 2)
    assert read(sorted(apart(chats()), key=lambda line: "response" in line)).steps == 12


@pytest.mark.parametrize(
    "failure",
    [{"http_status": 429, "response": {}}, {"success": False, "response": None}, {"response": "upstream timed out"}],
)
def test_a_failure_that_was_never_retried_is_no_step(read, failure):
    assert totals(read([*chats(), chat("lost")[1] | failure])) == totals(read(chats()))


def test_a_probe_for_one_token_may_have_a_long_prompt(read):
    probes = [chat("probe", 30 * n, steps=1, reply=1)[0] for n in range(5)]
    assert totals(read(chats() + probes)) == totals(read(chats()))


@pytest.mark.parametrize("body", [{"messages": "redacted-by-litellm"}, {"prompt": "Once"}, {}])
def test_counts_are_read_where_there_are_no_messages(read, body):
    rows = chats(hits=True)
    assert totals(read([row | {"request": body} for row in rows])) == totals(read(rows))


def test_counts_may_stand_beside_the_request(read):
    rows = chats(reply=400)
    flat = [row | row["response"]["usage"] | {"response": None} for row in rows]
    assert totals(read(flat)) == totals(read(rows))


@pytest.mark.parametrize(
    "row", [{"type": "turn.completed"}, {"start_time": NOON, "model": "m", "num_model_requests": 90}]
)
def test_the_counts_of_many_calls_are_not_one_call(read, row):
    with pytest.raises(InputError, match="no trace"):
        read([row | {"usage": {"input_tokens": 90_000, "output_tokens": 700}}])


def test_a_logger_that_keeps_the_last_messages_is_found_out_by_the_hits(read):
    rows = chats(hits=True, steps=6, ask=300)
    clean = read(rows)
    for row in rows:
        del row["request"]["messages"][1:-3]
    found = read(rows)
    assert (totals(found), found.misses, found.kv_tokens) == (totals(clean), [], clean.kv_tokens)


def test_text_that_was_cut_short_is_no_evidence_of_sharing(read):
    rows = chats(system=3000)
    for message in (message for row in rows for message in row["request"]["messages"]):
        message["content"] = message["content"][:60]
    assert warned(read(rows), "under half")


def test_a_latency_in_the_wrong_unit_is_noticed(read):
    assert warned(read([row | {"latency_s": 2000} for row in chats()]), "unit of its latency")


@pytest.mark.parametrize("unset", [{"timestamp": -1}, {"latency_s": -1}])
def test_a_negative_time_is_missing(read, unset):
    rows = chats()
    rows[5] |= unset
    assert totals(read(rows))[:4] == totals(read(chats()))[:4]


def test_a_request_for_several_choices_is_one_task_though_n_was_not_logged(read):
    (row,) = chat("a", steps=1)
    row["response"]["choices"] *= 4
    row["response"]["usage"]["completion_tokens"] *= 4
    found = read([row])
    assert (found.tasks - found.subagents, found.steps, found.output_per_step.max) == (1, 4, 40)


@pytest.mark.parametrize("seed", range(3))
def test_rows_without_sessions_are_joined_across_misses(read, seed):
    rng, rows = Random(seed), []
    for _ in range(30):
        second, prompt, held = rng.uniform(0, 300), rng.randrange(3000, 6000), 2000
        for _ in range(10):
            rows.append(spend(round(second, 3), prompt, held if rng.random() > 0.08 else 2000))
            second, prompt, held = second + 2 + rng.expovariate(1 / 6), prompt + rng.randrange(200, 2500), prompt
    assert read(rows).tasks == pytest.approx(30, abs=3)
    titles = [spend(round(rng.uniform(0, 300), 3), rng.randrange(200, 900), 0) for _ in range(30)]
    assert read(rows + titles).tasks == pytest.approx(60, abs=6)


def test_a_new_conversation_of_a_session_extends_only_itself(read):
    found = read(session("s", 0, 3000) + session("s", 100, 2900, 2000) + session("s", 200, 2800, 2000))
    assert found.best_cached_fraction == pytest.approx(found.recorded_cached_fraction, abs=0.01)


def test_a_sessions_calls_to_a_small_model_are_none_of_its_steps(read):
    titles = [spend(5 + 10 * n, 400 + n, 0, "s", 1) | {"model": "small"} for n in range(7)]
    assert read(session("s", 0, 20_000, steps=8, growth=810) + titles).steps_per_task.max == 8


def test_cached_and_reasoning_tokens_may_be_as_many_by_chance(read):
    counts = usage(1000, 50, 32) | {"reasoning_tokens": 32, "total_tokens": 1082}
    found = read([{"messages": [say("user", "Why?")], "usage": counts, "model": "m"}])
    assert (found.prompt_tokens, found.output_tokens) == (1000, 82)


def test_calls_that_fan_out_in_turn_are_told_by_their_hits(read):
    found = read([spend(3 * n, 5000 + 37 * n, 496 * bool(n), "s") for n in range(12)])
    assert (found.tasks, found.best_cached_fraction) == (12, found.recorded_cached_fraction)


def test_a_short_session_on_a_server_of_larger_blocks_misses_nothing(read):
    assert causes(read([spend(9 * n, 10_000 + 1000 * n, (9000 + 1000 * n) // 128 * 128, "s") for n in range(4)])) == []


def test_responses_that_no_id_ties_to_a_request_are_no_calls(read):
    assert read([{key: row[key] for key in row if key != "request_id"} for row in apart(chats())]).steps == 12
