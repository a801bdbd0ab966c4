"""`loadgen capture` as a process, since signals are how it ends."""

import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil

COMMAND = (sys.executable, "-m", "loadgen")


class Capturing:
    def __init__(self, process, folder):
        self.process, self.folder, self.said = process, folder, ""
        self.url = self.wait_for(r"Listening on (\S+)")[1]
        (self.recorder,) = psutil.Process(process.pid).children()

    def wait_for(self, pattern):
        while not (match := re.search(pattern, self.said)):
            line = self.process.stderr.readline()
            assert line, self.said
            self.said += line
        return match

    def post(self, body, path="/v1/chat/completions", **headers):
        request = Request(self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json", **headers})
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
                return reply.status, reply.read()
        except HTTPError as error:
            return error.code, error.read()

    def stop(self, how=signal.SIGINT):
        """Its output ends only when the recorder has ended too."""
        self.process.send_signal(how)
        output, rest = self.process.communicate(timeout=60)
        self.said += rest
        return output

    def saved(self):
        return "".join(file.read_text() for file in self.folder.iterdir())


@contextmanager
def capturing(url, folder, *flags):
    command = [*COMMAND, "capture", "--url", url, "--port", "0", "--out", folder, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Capturing(process, folder)
        finally:
            process.kill()
