"""`python -m tests.study.fake_vllm`: a server for a study to launch, whose KV size follows vLLM's arithmetic.

Like vLLM it has a child process. Each start is noted, with the processes, in the file that --notes names.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
from math import ceil

from aiohttp import web

from tests.mock_vllm import MockVllm, Say, for_ever

BLOCK_SIZE = 400

engine_is_dead = threading.Event()

parser = argparse.ArgumentParser()
parser.add_argument("--notes")
parser.add_argument("--port", type=int)
parser.add_argument("--api-key")
parser.add_argument("--max-model-len", type=int, default=16384)
parser.add_argument("--num-gpu-blocks-override", type=int)
parser.add_argument("--spec-method")
parser.add_argument("--as-version", default="0.32.0")
parser.add_argument("--attention-groups", type=int, default=1)
parser.add_argument("--trouble", choices=["refuses", "dies", "engine-dies", "hangs", "ignores-term", "ignores-blocks"])


class Fake(MockVllm):
    def metrics_page(self):
        blocks = options.num_gpu_blocks_override if options.trouble != "ignores-blocks" else None
        blocks = blocks or (59 if options.spec_method else 104)
        longest = options.attention_groups * ceil(options.max_model_len / BLOCK_SIZE)
        tokens = int(blocks / (longest + (8 if options.spec_method else 6)) * options.max_model_len)
        page = super().metrics_page().replace('num_gpu_blocks="1000"', f'num_gpu_blocks="{blocks}"')
        return page.replace(f'kv_cache_size_tokens="{1000 * BLOCK_SIZE}"', f'kv_cache_size_tokens="{tokens}"')

    async def _start(self):
        await super()._start()
        await web.TCPSite(self._runner, "127.0.0.1", options.port).start()


async def reply(body):
    if options.trouble == "dies" and body.get("tools"):
        print("(EngineCore pid=7) torch.OutOfMemoryError: CUDA out of memory.", flush=True)
        os._exit(1)
    if options.trouble == "hangs" and body.get("tools"):
        print("hanging", flush=True)
        await for_ever()
    return Say()


def gate(request, body):
    """A dead engine leaves the front end up, as in vLLM."""
    if options.trouble == "engine-dies" and body and body.get("tools") and not engine_is_dead.is_set():
        print("(Worker_TP0 pid=8) ERROR 12-25 17:14:50 [worker.py:9] torch.OutOfMemoryError: CUDA out of memory.")
        print("(EngineCore pid=7) RuntimeError: Executor failed.")
        print("(APIServer pid=6) vllm.v1.engine.exceptions.EngineDeadError: See stack trace.\n" * 3000, flush=True)
        engine_is_dead.set()
    if engine_is_dead.is_set():
        return web.Response(status=503)
    if request.path == "/version":
        return web.json_response({"version": options.as_version})
    return web.Response() if request.path == "/health" else None


if __name__ == "__main__":
    options = parser.parse_args()
    if options.trouble == "ignores-term":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"], start_new_session=options.trouble == "ignores-term")
    with open(options.notes, "a") as notes:  # noqa: PTH123
        print(
            json.dumps({"pids": [os.getpid(), child.pid], "setting": os.environ.get("VLLM_SETTING"), **vars(options)}),
            file=notes,
        )
    print(f"non-default args: {sys.argv[1:]}", flush=True)
    if options.trouble == "refuses":
        print("(EngineCore pid=7) ERROR 12-25 17:14:50 [core.py:9] ValueError: The KV cache is too small.")
        print("(EngineCore pid=7) Exception: WorkerProc initialization failed. See stack trace for root cause.")
        sys.exit("(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.")
    settings = {"api_key": options.api_key, "max_model_len": options.max_model_len, "block_size": BLOCK_SIZE}
    with Fake(script=reply, gate=gate, **settings):
        threading.Event().wait()
