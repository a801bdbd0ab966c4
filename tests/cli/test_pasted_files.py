"""Each file of `pastes` holds settings that were once misread, with the right figures or what a refusal must name."""

import json
import os
from pathlib import Path

import pytest

SIMULATE = ("simulate", "--model", "qwen3-8b", "--card", "h100-sxm", "--plain", "--agents", 8, "--limit", 8, "--json")
PASTES = Path(__file__).with_name("pastes")


@pytest.mark.parametrize("path", sorted(PASTES.glob("*.json")), ids=lambda path: path.stem)
def test_a_paste_gives_its_figures_or_is_refused_by_name(command, tmp_path, path):
    case = json.loads(path.read_text())
    ended = command(*SIMULATE, "--vllm-version", "0.32", "--out", tmp_path / "run", "--", *case["flags"])
    if "expect" in case:
        assert (ended.json["running"]["peak"], ended.json["kv_cache_tokens"]) == (3, 48_000)
    else:
        assert (ended.status, any(name in ended.err for name in case["or_refusal_naming"])) == (2, True)
    shown = ended.out + ended.err + "".join(file.read_text() for file in tmp_path.glob("run/*"))
    assert not [secret for secret in case.get("secrets", []) if secret in shown]


def test_a_pipe_is_read_once(command):
    reading, writing = os.pipe()
    os.write(writing, json.loads((PASTES / "systemd-unit.json").read_text())["flags"][0].encode())
    os.close(writing)
    assert command(*SIMULATE, "--", f"/dev/fd/{reading}").json["running"]["peak"] == 3
    os.close(reading)


@pytest.mark.parametrize("words", [["--api-key sesame --seed 1"], ["--model", "model: m\napi-key: sesame"]])
def test_text_before_the_dashes_is_not_shown(command, words):
    ended = command(*SIMULATE, *words)
    assert (ended.status, "after a `--`" in ended.err, "sesame" in ended.err) == (2, True, False)
