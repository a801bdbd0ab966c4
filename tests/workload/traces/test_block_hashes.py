from itertools import combinations, takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen import InputError
from loadgen.core.shape import conversations, shared_tokens
from loadgen.workload.traces.tasks import traffic
from tests.workload.traces.samples import RECORDS, hashed, mooncake, sent, shapes, warned, workload_of


def common(one, other):
    return sum(takewhile(bool, map(int.__eq__, one, other)))


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=5), st.integers(0, 3)), min_size=2))
def test_the_tokens_sent_have_exactly_the_recorded_lengths_and_sharing(tmp_path_factory, recorded):
    requests = [hashed(4 * len(ids) + tail, ids) for ids, tail in recorded]
    workload = workload_of(tmp_path_factory.getbasetemp(), [{"block_size": 4, "requests": requests}])
    prompts = [request.token_ids for request in sent(workload.open(0))]
    assert list(map(len, prompts)) == [request["in"] for request in requests]
    for one, other in combinations(range(len(requests)), 2):
        assert common(prompts[one], prompts[other]) == 4 * common(recorded[one][0], recorded[other][0])


@pytest.mark.parametrize(("scope", "shared"), [("local", 0), (None, 0), ("global", 128)])
def test_ids_are_shared_only_within_their_scope(tmp_path, scope, shared):
    one, other = shapes(workload_of(tmp_path, [{"hash_id_scope": scope, "requests": [hashed(130, [1, 2])]}] * 2))
    assert shared_tokens(one.steps[0].prompt, other.steps[0].prompt) == shared


def test_a_sub_agent_stands_in_the_step_that_waited_for_it_and_shares_its_ids(tmp_path):
    inner = {"type": "subagent", "requests": [hashed(64, [7])]}
    own = [hashed(128, [1, 5], t=0), inner, hashed(192, [1, 5, 6], t=1, api_time=2)]
    first, last = hashed(128, [1, 2], t=0, api_time=2), hashed(192, [1, 2, 3], t=9, think_time=7)
    (task,) = shapes(
        workload_of(tmp_path, [{"requests": [first, {"type": "subagent", "t": 3, "requests": own}, last]}])
    )
    parent, child, grandchild = conversations(task.steps)
    assert (len(parent), len(child), len(grandchild), parent[1].subagents) == (2, 2, 1, (child,))
    assert shared_tokens(parent[0].prompt, child[0].prompt) == 64
    assert (child[0].delay_s, parent[1].delay_s) == (3 - 2, 9 - (3 + 1 + 2))


def test_a_wait_leaves_out_the_original_servers_time_where_it_is_known(tmp_path):
    times = [{"t": 0, "think_time": 9}, {"t": 10, "think_time": 3, "api_time": 4}, {"t": 20}, {"t": 25}]
    workload = workload_of(tmp_path, [{"requests": [hashed(64, [1], **time) for time in times]}])
    assert [step.delay_s for step in workload.shape(0).steps] == [0, 3, 6, 5]
    assert warned(workload, "`latency_s` (1) wait for the whole gap")


@pytest.mark.parametrize(("scale", "times"), [(1, [0, 0.1, 0.3]), (2, [0, 0.2, 0.6]), (0, [None] * 3)])
def test_mooncake_lines_arrive_in_seconds_from_the_first(tmp_path, scale, times):
    workload = workload_of(tmp_path, RECORDS["mooncake"][::-1], time_scale=scale)
    assert [task.arrival_s for task in shapes(workload)] == times
    assert warned(workload, "recorded time") == bool(scale)


def test_a_mooncake_line_may_be_only_so_late(tmp_path, monkeypatch):
    monkeypatch.setattr(traffic, "MOST_LINES_LATE", 2)
    lines = {second: mooncake(1000 * second, 1 + second, [second]) for second in range(6)}
    tasks = shapes(workload_of(tmp_path, [lines[second] for second in (1, 2, 0, 4, 5, 3)]))
    assert [(task.arrival_s, task.steps[0].prompt_tokens) for task in tasks] == [(n, n + 1) for n in range(6)]
    with pytest.raises(InputError, match=r"line 4: over 2 earlier lines arrive later\. Sort the trace"):
        workload_of(tmp_path, [lines[second] for second in (1, 2, 3, 0)])


def test_mooncakes_partial_last_block_is_shared_too(tmp_path):
    one, other = shapes(workload_of(tmp_path, [mooncake(0, 600, [0, 1])] * 2))
    assert shared_tokens(one.steps[0].prompt, other.steps[0].prompt) == 600


def test_another_block_size_is_not_misread(tmp_path):
    with pytest.raises(InputError, match=r"line 2: a prompt of 64 tokens cannot have 4 `hash_ids` for blocks of 512"):
        workload_of(tmp_path, [mooncake(0, 600, [0, 1]), mooncake(0, 64, [0, 1, 2, 3])])
    with pytest.raises(InputError, match="line 1, request 2: a prompt of 640"):
        workload_of(tmp_path, [{"requests": [hashed(64, [0]), hashed(640, [0])]}])
