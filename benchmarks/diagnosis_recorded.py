"""`diagnose` on the kept /metrics pages of real servers, against the gain that a recording of the cure shows.

    python -m benchmarks.diagnosis_recorded

A cause is taken to be true where the same tasks ran at least 10% quicker on a server with its cure.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import loadgen

RECORDINGS = Path(__file__).with_name("recordings")
SMALL, LARGE, CHECK = "h100-mtp/27b-small-cache", "h100-mtp/27b-large-cache", "h100-0.36-check-27b/27b"
# The server, the run, the true cause, and the server that has its cure.
CASES = (
    ("diagnosis/h100/evictions/planted", "agents", "evictions", "diagnosis/h100/evictions/cured"),
    (f"{SMALL}-mtp-1", "suite-4-agents", "evictions", f"{SMALL}-mtp-1-offload"),
    (f"{SMALL}-mtp-3", "suite-4-agents", "evictions", f"{LARGE}-mtp-3"),
    (f"{SMALL}-control", "suite-4-agents", "evictions", f"{SMALL}-offload"),
    (f"{CHECK}-mtp-1-24gb", "medium-4-agents", "speculation_loses", f"{CHECK}-24gb"),
    *((server, "suite-4-agents", None, None) for server in (SMALL, f"{SMALL}-offload", LARGE, f"{LARGE}-mtp-1")),
    (f"{CHECK}-mtp-1-24gb", "suite-5-agents", None, None),
    ("h100-0.36-fit/llama-8b-defaults", "suite-8-agents", None, None),
    ("diagnosis/h100/evictions/cured", "agents", None, None),
)


def main():
    for name, run, cause, cured in CASES:
        server = RECORDINGS / name
        pages = sorted([*server.glob("metrics*"), *(server / run).glob("metrics*")])
        with TemporaryDirectory() as out:
            findings = loadgen.diagnose(pages, model=server / "config.json", card="h100-sxm", out=out).findings
        found = ", ".join(f"{each.cause} {each.change} {each.change_range}" for each in findings) or "nothing"
        rates = [loadgen.read_summary(RECORDINGS / each / run).tasks_per_hour for each in (name, cured) if each]
        print(f"{name}/{run}: {f'{cause} {rates[1] / rates[0] - 1:+.2f}' if cause else 'healthy'}; found {found}")


if __name__ == "__main__":
    main()
