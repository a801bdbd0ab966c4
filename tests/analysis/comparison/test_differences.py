import shlex

import pytest

from loadgen.analysis.comparison.compare import compare_runs
from loadgen.core.records import ServerInfo
from tests.analysis.made_up_runs import MTP, made_up_run

DRAFTED = {"vllm:spec_decode_num_drafts_total": 10, "vllm:spec_decode_num_draft_tokens_total": 20}


def compared(baseline, candidate):
    return compare_runs([made_up_run(600, **baseline)], [made_up_run(700, **candidate)])


def listed(comparison):
    return [(each.kind, each.name, each.baseline, each.candidate) for each in comparison.differences]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("--max-model-len 16K -tp 2", "--tensor_parallel_size=2 --max-model-len 16384"),
        ("--spec-method mtp --spec-tokens 1", """-sc '{"num_speculative_tokens": 1, "method": "mtp"}'"""),
        ("--gpu-memory-utilization .9", "--gpu-memory-utilization 0.90"),
        ("--enable-prefix-caching --kv-cache-dtype auto --no-enforce-eager", ""),
        ("--port 8000 --api-key '***'", "--port 8001 --host 127.0.0.1"),
    ],
)
def test_two_spellings_of_one_server_do_not_differ(ours, theirs):
    assert listed(compared({"args": shlex.split(ours)}, {"args": shlex.split(theirs)})) == []


def test_one_flag_is_credited_only_where_nothing_else_differs():
    assert compared({}, {"args": MTP}).only_adds_speculation
    several = compared(
        {"server": ServerInfo(version="0.31.0", args=["VLLM_USE_X=0", "--max-num-seqs", "256"])},
        {"server": ServerInfo(version="0.32.0", args=["--max-num-seqs", "8", "--no-enable-prefix-caching", *MTP])},
    )
    assert listed(several) == [
        ("flag", "--max-num-seqs", "256", "8"),
        ("flag", "--enable-prefix-caching", None, "off"),
        ("flag", "--speculative-config", None, MTP[1]),
        ("environment", "VLLM_USE_X", "0", None),
        ("version", "vLLM version", "0.31.0", "0.32.0"),
    ]
    assert (several.verdict, several.sole_difference, several.only_adds_speculation) == ("slower", None, False)


def test_where_flags_were_not_recorded_the_metrics_tell_and_no_flag_is_credited():
    def server(dtype, blocks, **more):
        labels = {"cache_dtype": dtype, "enable_prefix_caching": "True", "num_gpu_blocks": blocks}
        return ServerInfo(cache_config=labels, **more)

    baseline = {"server": server("auto", "100"), "counters": {"vllm:num_preemptions_total": 0}}
    comparison = compared(baseline, {"server": server("fp8", "200", args=["--seed", "1"]), "counters": DRAFTED})
    assert listed(comparison) == [
        ("metrics", "--kv-cache-dtype", "auto", "fp8"),
        ("metrics", "--speculative-config", "not set", "drafts to depth 2"),
    ]
    alone = compared(baseline, {"server": server("auto", "100"), "counters": DRAFTED})
    assert (len(alone.differences), alone.flags_recorded, alone.sole_difference) == (1, False, None)


def test_the_metrics_show_what_the_recorded_flags_left_out():
    sides = ({"server": ServerInfo(args=[], cache_config={"enable_prefix_caching": on})} for on in ("True", "False"))
    assert listed(compared(*sides)) == [("metrics", "--enable-prefix-caching", "on", "off")]


def test_another_card_or_model_is_a_difference_of_the_servers():
    comparison = compared({"card": "l4"}, {"card": "b200", "server": ServerInfo(model="other", args=[])})
    assert listed(comparison) == [("deployment", "model", "m", "other"), ("deployment", "card", "l4", "b200")]
    assert (comparison.verdict, comparison.like_for_like) == ("slower", False)
