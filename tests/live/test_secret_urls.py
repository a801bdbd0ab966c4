"""A gateway may take its key anywhere in the URL, and echo it."""

import pytest
from aiohttp import web

from tests.live.capture.capturing import capturing
from tests.mock_vllm import refusal

KEY = "hunter2hunter"
RUN = ("run", "--plain", "--limit", "1", "--agents", "1", "--no-warm-up", "--out", "out")


@pytest.fixture
def gateway(server):
    """The mock's routes stand behind the key."""
    routes = server._handle
    server.answer = lambda request: None

    async def behind_key(request, body):
        if KEY in request.path:
            path = request.path.replace(f"/{KEY}", "")
            return server.answer(request) or await routes(Rerouted(request, path))
        return None

    server.gate = behind_key
    return server


class Rerouted:
    def __init__(self, request, path):
        self._request, self.path, self.can_read_body = request, path, request.method == "POST"

    def __getattr__(self, name):
        return getattr(self._request, name)


@pytest.mark.parametrize("url", ["{url}/{key}/v1", "{host}/{key}", "{url}/v1?code={key}", "me:{key}@{host}"])
def test_run_neither_saves_nor_prints_it(gateway, command, tmp_path, url):
    url = url.format(url=gateway.url, host=gateway.url.removeprefix("http://"), key=KEY)
    ended = command(*RUN, "--url", url, "--metrics-url", f"{gateway.url}/{KEY}/none", "--dcgm-url", url)
    report = command("report", "out", "--html", "page.html")
    assert (ended.status, report.status) == (0, 0)
    saved = [file.read_text(errors="replace") for file in tmp_path.rglob("*") if file.is_file()]
    assert not [text for text in (ended.out, ended.err, report.out, *saved) if KEY in text]


@pytest.mark.parametrize(
    "answer",
    [
        lambda _: refusal(403, f"Unknown key {KEY}"),
        lambda request: web.Response(status=307, headers={"Location": str(request.url)}),
    ],
)
def test_an_error_does_not_echo_it(gateway, command, answer):
    gateway.answer = answer
    ended = command(*RUN, "--url", f"{gateway.url}/{KEY}")
    assert ended.status == 1 and gateway.url in ended.err and KEY not in ended.err


def test_nor_does_the_refusal_of_a_mistyped_url(command):
    ended = command(*RUN, "--url", f"http://host/a b/{KEY}")
    assert ended.status == 2 and KEY not in ended.err


def test_capture_neither_saves_nor_prints_it(gateway, tmp_path):
    with capturing(f"{gateway.url}/{KEY}/v1", tmp_path / "out") as capture:
        body = {"model": "mock", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "stream_options": {}}
        assert capture.post(body)[0] == 200
        assert KEY not in capture.stop() + capture.said + capture.saved()
        assert f"{gateway.url}/***" in capture.saved()
