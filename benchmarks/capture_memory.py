"""The recorder's memory over days of traffic on a made-up clock: it must level off.

A request ends every 4 s, in conversations of 10 steps that each add 1 kB of text that was never sent before. The
prefix tree is cleared out after about 1 GB of new text; here it is after a fortieth of that, so that the run is short.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import psutil
from paced import within

from loadgen.core.records import RunInfo, ServerInfo
from loadgen.core.run_folder import RunWriter
from loadgen.live.agent import Clock
from loadgen.live.capture.ledger import Ledger
from loadgen.live.capture.transcript import Copy, Transcript
from loadgen.workload.traces.tasks import prefix_tree

DAYS = int(sys.argv[1]) if len(sys.argv) > 1 else 8
DAY_S, STEP_S, STEPS = 86_400, 4, 10
REPLY = {"role": "assistant", "content": "Done."}


def transcript(messages: list[dict], at: float) -> Transcript:
    request = json.dumps({"messages": messages}).encode()
    usage = {"prompt_tokens": len(request) // 4, "completion_tokens": 2}
    reply = json.dumps({"choices": [{"message": REPLY}], "usage": usage}).encode()
    bodies = (Copy(reads=[(at, body)]) for body in (request, reply))
    return Transcript(b"/v1/chat/completions", *bodies, status=200, started_at=at, ended_at=at + 1)


def main() -> bool:
    prefix_tree.MOST_NEW_PIECES //= 40
    chance, megabytes = random.Random(0), []
    info = RunInfo(source="measured", status="running", agents=1, server=ServerInfo(block_size=16))
    with tempfile.TemporaryDirectory() as folder, RunWriter(Path(folder), info) as writer:
        ledger = Ledger(writer, info, Clock(origin=0), None, print)
        for day in range(DAYS):
            for start_s in range(day * DAY_S, (day + 1) * DAY_S, STEP_S * STEPS):
                messages = []
                for step in range(STEPS):
                    messages.append({"role": "user", "content": chance.randbytes(400).hex(" ", 2)})
                    ledger.add(transcript(messages, start_s + step * STEP_S))
                    messages.append(REPLY)
            ledger.checkpoint()
            megabytes.append(psutil.Process().memory_info().rss / 1e6)
            print(f"Day {day + 1}: {megabytes[-1]:.0f} MB", flush=True)
        assert not any("not recorded" in warning for warning in info.warnings), info.warnings
    return within("The second half's peak over the first's", max(megabytes) / max(megabytes[: DAYS // 2]), 1.1)


if __name__ == "__main__":
    sys.exit(not main())
