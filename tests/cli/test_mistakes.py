"""A new user's slips each get one message with the way out."""

import shutil
import subprocess
import sys

import pytest

from tests.warehouse import FAMILY

SIMULATE = ("simulate", "--model", "qwen3-8b", "--card", "l40s")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*SIMULATE, "--max-model-len", 4096), "--max-model-len is a flag of vLLM. Put vLLM's flags last"),
        (("serve", "--no-enable-prefix-caching"), "--no-enable-prefix-caching is a flag of vLLM"),
        (("plan", "-tp=2"), "-tp is a flag of vLLM"),
        (("calibrate", "runs", "--enforce_eager"), "--enforce_eager is a flag of vLLM"),
        ((*SIMULATE, "--", "--max-model-len", 4096, "--agents", 2), "--agents is an option of loadgen"),
        ((*SIMULATE, "--", "--json"), "--json is an option of loadgen"),
        ((*SIMULATE, "--", "--limit", 8), "--limit is an option of loadgen"),
        ((*SIMULATE, "--", "--profile=h100.json"), "--profile is an option of loadgen"),
        (("plan", "--agents", 1, 2, "--card", "l40s"), "A word after --agents belongs to no option"),
        (("simulate", "qwen3-8b", "--card", "l40s"), "The first word belongs to no option"),
        ((*SIMULATE, "--", "--max-model-len 4096 --limit 8"), "--limit is an option of loadgen"),
        ((*SIMULATE, "--limit", 10**12), "--limit must be from 1 to 2,000,000"),
        ((*SIMULATE, "--duration", 1e300), "--duration must be from"),
        ((*SIMULATE, "--tool-delay", 1e300), "--tool-delay must be from"),
        ((*SIMULATE, "--seed", 10**400), "--seed must be from"),
        ((*SIMULATE, "--out", "caf\udce9"), "Argument 7 is not UTF-8 text"),
        ((*SIMULATE, "--out", "x" * 300), "File name too long"),
        ((*SIMULATE, "--trace", ""), "The path after --trace is empty"),
        (("report", "nowhere"), "it does not exist"),
        (("report", "runs/a/run.json"), "it is a file. Give the folder"),
        (("report", "runs"), "such as runs/a."),
        (("report", "."), "Give a folder that `loadgen run` or `loadgen simulate` wrote"),
    ],
)
def test_a_slip_is_refused_with_the_way_out(command, tmp_path, arguments, message):
    (tmp_path / "runs/a").mkdir(parents=True)
    (tmp_path / "runs/a/run.json").touch()
    ended = command(*arguments)
    assert (ended.status, ended.out, ended.err.count("\n")) == (2, "", 1)
    assert message in ended.err


def test_a_stray_word_is_not_shown_since_it_may_be_a_key(command, server):
    ended = command("run", "--url", server.url, "--header", "X-Key:", "sesame")
    assert "A word after --header" in ended.err
    assert "sesame" not in ended.err


def test_a_name_that_both_have_may_stand_on_either_side(command):
    flags = ("vllm", "serve", "m", "--seed", 2, "--max-model-len", 8192)
    assert command(*SIMULATE, "--limit", 1, "--seed", 1, "--", *flags).status == 0


def test_a_simulation_does_not_call_its_tasks_graded(command):
    assert " · task suite · " in command(*SIMULATE, "--limit", 1).out


@pytest.mark.parametrize("arguments", [(), ("run",), ("lossless", "compare")])
def test_help_shows_no_value_for_a_switch(command, arguments):
    ended = command(*arguments, "-h")
    assert "--help" in ended.out
    assert "<bool>" not in ended.out


def test_a_files_name_that_is_not_unicode_gives_no_traceback(command, tmp_path):
    shutil.copy(FAMILY, tmp_path / "caf\udce9.py")
    ended = command(*SIMULATE, "--tasks", ".", "--limit", 1)
    assert (ended.status, "not valid Unicode" in ended.err) == (2, True)


@pytest.mark.parametrize("name", ["simulate", "report"])
def test_a_full_disk_names_its_file(command, name):
    simulate = (*SIMULATE, "--limit", 8, "--out", "run")
    if name == "report":
        command(*simulate)
    program = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (600, 600)); import loadgen.__main__ as m; m.main()"
    arguments = simulate if name == "simulate" else ("report", "run", "--csv", "run/table.csv")
    ended = subprocess.run([sys.executable, "-B", "-c", program, *map(str, arguments)], capture_output=True, text=True)
    assert (ended.returncode, "Cannot write run/" in ended.stderr) == (1, True)
