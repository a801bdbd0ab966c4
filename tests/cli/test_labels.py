import pytest

SIMULATE = ("simulate", "--model", "qwen3-8b", "--card", "l40s", "--agents", 1, "--limit", 5)


@pytest.mark.parametrize("load", [(), ("--scripted",)])
def test_what_holds_for_every_simulation_stands_in_its_table_and_is_no_warning(command, load):
    ended = command(*SIMULATE, *load)
    assert "5 completed, not graded" in ended.out and "tokens (estimated)" in ended.out
    assert "Warning" not in ended.err


def test_a_stated_cache_and_an_assumed_solve_rate_take_their_place(command):
    out = command(*SIMULATE, "--solve-rate", 0.8, "--", "--kv-cache-memory-bytes", "20G").out
    assert "solved (assumed)" in out and "not graded" not in out and "(estimated)" not in out
