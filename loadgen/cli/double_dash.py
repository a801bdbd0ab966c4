"""A command line in two parts: loadgen's options, then `--` and vLLM's flags."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from loadgen.core.errors import InputError
from loadgen.core.files import read_text
from loadgen.core.vllm.pasted import read_pasted
from loadgen.core.vllm.releases.flag_table import KNOWN, SPELLINGS

_MEANT_FOR_THE_CLIENT = {"api-key", "host", "port"}  # vLLM has these too, but moving them would not help
_AFTER = "loadgen.after_dashes"


class DoubleDashCommand(TyperCommand):
    """Refuses a word on the wrong side of `--`, where it would be ignored or taken for the model's name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        before, after = args[:cut], args[cut + 1 :]
        if after and re.fullmatch(r"-|/dev/(stdin|fd/\d+)", after[0]):  # a pipe can be read only once
            after[0] = read_text(Path("/dev/stdin" if after[0] == "-" else after[0])) + "\n"
            args = [*before, "--", *after]
        options = {name for option in self.params for name in (*option.opts, *option.secondary_opts)}
        _check_before(before, options)
        _check_after(read_pasted(after).words, options)
        ctx.meta[_AFTER] = after
        rest = super().parse_args(ctx, args)
        words = ctx.params.get("vllm_flags") or []
        if len(words) > len(after):
            raise _stray(words[0], before)
        return rest


def after_dashes(context: Any) -> list[str]:
    """For a command with arguments of its own, at whose end typer puts these words."""
    return list(context.meta[_AFTER])


def _check_before(words: list[str], options: set[str]) -> None:
    for spelling in (_name(word) for word in words if word.startswith("-")):
        meaning = SPELLINGS.get(spelling.replace("_", "-"))
        if spelling not in options and meaning and meaning[0] not in _MEANT_FOR_THE_CLIENT:
            raise InputError(f"{spelling} is a flag of vLLM. Put vLLM's flags last, after a `--` of its own.")
    for previous, word in pairwise(["", *words]):
        is_several = re.match(r"-[^\s=]*\s", word) or ("\n" in word and "--acceptance" not in previous + _name(word))
        if is_several or (previous == "--model" and re.search(r"\s--\w", word)):
            raise InputError("Pasted text stands among loadgen's options. Put it last, after a `--` of its own.")


def _check_after(words: list[str], options: set[str]) -> None:
    """Also where vLLM would take it for an abbreviation, as it takes --profile for --profiler-config."""
    for spelling in (_name(word) for word in words if word.startswith("--")):
        if spelling in options and spelling.removeprefix("--") not in KNOWN:
            raise InputError(f"{spelling} is an option of loadgen, and stands among vLLM's flags. Put it before `--`.")


def _stray(word: str, words: list[str]) -> InputError:
    """The word itself is not shown: after a --header without quotes, it is a key."""
    place = len(words) - words[::-1].index(word)
    earlier = [_name(option) for option in words[:place] if option.startswith("--")]
    if not earlier:
        return InputError("The first word belongs to no option. Put the option's name before it, as in `--model M`.")
    return InputError(
        f"A word after {earlier[-1]} belongs to no option. Join a list with commas, put a value that holds spaces "
        "in quotes, and put vLLM's flags after `--`."
    )


def _name(option: str) -> str:
    return re.split(r"[=\s]", option)[0]
