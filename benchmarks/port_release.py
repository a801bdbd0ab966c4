"""Hold loadgen against one release of vLLM, and print what differs. docs/architecture.md describes a port.

Usage: python -m benchmarks.port_release VERSION [--cases N] [--seed N] [--vllm-python PYTHON]

It installs the official wheel (9 GB; it needs uv, and no GPU), writes that release's table of flags, and runs random
cases through its scheduler and its sizing of the KV cache. It also compares its choice of attention backend. A release
without rules of its own gets those of the one before. The exit status is 1 unless every case is the same.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from loadgen.core.vllm import releases
from loadgen.core.vllm.releases.flag_table import TABLES, FlagTable
from loadgen.core.vllm.releases.versions import is_version, number_of, release_name

ROOT = Path(__file__).resolve().parents[1]
SIZING_CASES = 10  # for each one of the scheduler's, which has many kinds


def install(version: str) -> Path:
    folder = ROOT / f".venv-vllm-{version}"
    wanted = f"vllm=={version}" if version.count(".") > 1 else f"vllm=={version}.*"
    subprocess.run(["uv", "venv", "--quiet", "--allow-existing", "--python", sys.executable, folder], check=True)
    subprocess.run(["uv", "pip", "install", "--quiet", "--python", folder, wanted], check=True)
    return folder / "bin/python"


def write_table(python: Path, version: str) -> FlagTable:
    dumped = subprocess.run([python, "-B", ROOT / "benchmarks/rig/dump_flags.py"], capture_output=True)
    if dumped.returncode:
        sys.exit(f"{dumped.stderr.decode()[-2000:]}\nThis release may need a further stub in benchmarks/rig/no_gpu.py.")
    table = msgspec.json.decode(dumped.stdout, type=FlagTable)
    if number_of(table.version) != number_of(version):
        sys.exit(f"{python} has vLLM {table.version}, and not {version}.")
    Path(releases.__file__).with_name(f"{release_name(version)}.json").write_bytes(dumped.stdout)
    return table


def differences(before: FlagTable, after: FlagTable) -> Iterator[str]:
    if before.default_block_size != after.default_block_size:
        yield f"The default block size goes from {before.default_block_size} to {after.default_block_size}."
    old_flags, new_flags = ({f"--{name}": flag for name, flag in each.flags.items()} for each in (before, after))
    yield from _came_and_went("flags", old_flags, new_flags)
    yield from _came_and_went("keys", before.keys, after.keys)
    yield from _came_and_went("cache labels", before.cache_labels, after.cache_labels)
    for name in sorted(old_flags.keys() & new_flags.keys()):
        old, new = old_flags[name], new_flags[name]
        if old.default != new.default:
            yield f"The default of {name} goes from {old.default} to {new.default}."
        if old.choices and new.choices:
            yield from _came_and_went(f"choices of {name}", dict.fromkeys(old.choices), dict.fromkeys(new.choices))


def _came_and_went(what: str, before: Mapping[str, object], after: Mapping[str, object]) -> Iterator[str]:
    for word, names in (("New", after.keys() - before.keys()), ("Gone", before.keys() - after.keys())):
        if names:
            yield f"{word} {what}: {', '.join(sorted(names))}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("version", help="such as 0.36 or 0.36.0")
    parser.add_argument("--cases", type=int, default=15, help="of each kind of cache, without offload and with")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vllm-python", type=Path, help="where that release is installed already")
    options = parser.parse_args()
    if not is_version(options.version):
        parser.error(f"{options.version} is not a version of vLLM.")
    python = options.vllm_python or install(options.version)
    table = write_table(python, options.version)
    for before in [each for each in TABLES if number_of(each.version) < number_of(table.version)][-1:]:
        print(
            f"The parser of vLLM {table.version}, against that of {before.version}",
            *differences(before, table),
            sep="\n",
        )
    sys.stdout.flush()
    # Each comparison is a process of its own, which reads the table that was just written.
    scheduler = ["scheduler_exact", "--vllm-python", python, "--cases", options.cases, "--first", options.seed]
    sizing = ["sizing_exact", python, SIZING_CASES * options.cases, options.seed]
    failed = [
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *map(str, words)], cwd=ROOT).returncode
        for name, *words in (scheduler, [*scheduler, "--offload"], sizing, ["attention_exact", python])
    ]
    return int(any(failed))


if __name__ == "__main__":
    sys.exit(main())
