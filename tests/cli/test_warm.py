import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    """vLLM's API, with a token a character."""

    def do_GET(self):
        self.answer(200 if self.path == "/v1/models" else 404, self.server.models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        self.server.gate()
        text = body.get("prompt") or "".join(message["content"] for message in body["messages"])
        if text.startswith("refuse "):
            self.answer(400, {"error": {"message": text.removeprefix("refuse ")}})
        elif text != "hang up":
            details = {"cached_tokens": 2} if text.startswith("old") else None
            usage = {"prompt_tokens": len(text), "prompt_tokens_details": details}
            self.answer(200, {"usage": usage})

    def answer(self, status, body):
        self.send_response(status if self.headers["Authorization"] == self.server.key else 401)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    (tmp_path / "doc").write_text("text")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.url, mock.requests, mock.key = f"http://127.0.0.1:{mock.server_port}", [], None
        mock.models, mock.gate = {"data": [{"id": "base"}, {"id": "adapter"}]}, lambda: None
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def warm(strata, server):
    return lambda *arguments, **options: strata("warm", "--url", server.url, *arguments, **options)


def message(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ([], {"messages": [message("user", "text")]}),
        (["--system", "doc"], {"messages": [message("system", "text"), message("user", "text")]}),
        (["--as", "system"], {"messages": [message("system", "text"), message("user", "?")]}),
        (["--as", "completion"], {"prompt": "text"}),
        (
            ["--as", "completion", "--model", "adapter", "--extra", '{"cache_salt": "s"}'],
            {"prompt": "text", "model": "adapter", "cache_salt": "s"},
        ),
    ],
    ids=str,
)
def test_a_document_goes_in_the_form_asked_for(warm, server, flags, fields):
    warm("doc", *flags)
    path = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
    assert server.requests == [(path, {"model": "base", "max_tokens": 1, "stream": False} | fields)]


def test_each_document_of_a_folder_has_its_outcome(warm, tmp_path):
    files = {
        "a.txt": b"old text",
        "b/windows.txt": "\ufeffé\r\n".encode(),
        "c.pdf": b"%PDF\xe2\xe3",
        "d.txt": b"",
        "e[red]\x1b.txt": b"refuse [bold]too long\x1b[2J",
        "f.txt": b"hang up",
        "g.txt": b"refuse there is no chat template",
        ".hidden": b"x",
        ".git/config": b"x",
    }
    for name, data in files.items():
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "docs" / name).write_bytes(data)
    report = warm("docs", "docs/a.txt", "--json", status=1)
    outcomes = {document.pop("path")[5]: document for document in report["documents"]}
    assert (len(report["documents"]), report["tokens"], report["failed"]) == (7, 11, 5)
    assert outcomes["a"] == {"tokens": 8, "cached_tokens": 2, "error": None}
    assert outcomes["b"] == {"tokens": 3, "cached_tokens": None, "error": None}
    errors = {"c": "byte 4 is not UTF-8", "d": "empty", "f": "cannot reach", "g": "--as completion"}
    for name, error in errors.items():
        assert error in outcomes[name]["error"]
    output = warm("docs", status=1)
    assert r"failed: docs/e[red]\x1b.txt" in output
    assert r"answered 400: [bold]too long\x1b[2J" in output
    assert "2 documents (11 tokens)" in output


def test_requests_go_as_many_at_a_time_as_asked(warm, server, tmp_path):
    for number in range(6):
        (tmp_path / str(number)).write_text("text")
    arrived = []
    server.gate = threading.Barrier(3, lambda: arrived.append(len(server.requests)), 60).wait
    warm(*range(6), "--concurrency", 3)
    assert arrived == [3, 6]


def test_the_key_comes_from_the_option_or_the_environment(warm, server, monkeypatch):
    server.key = "Bearer secret"
    assert "--api-key" in warm("doc", status=2)
    warm("doc", "--api-key", "secret")
    monkeypatch.setenv("VLLM_API_KEY", "secret\n")
    warm("doc")
    assert len(server.requests) == 2


@pytest.mark.parametrize("url", ["127.0.0.1:{}", "http://127.0.0.1:{}/", "http://127.0.0.1:{}/v1/"])
def test_urls_as_people_type_them(strata, server, url):
    assert "1 document" in strata("warm", "doc", "--url", url.format(server.server_port))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["absent"], "absent: No such file"),
        (["empty"], "no documents in empty"),
        (["doc", "--model", "typo"], "It serves base, adapter"),
        (["doc", "--extra", "[1]"], "JSON object"),
        (["doc", "--system", "doc", "--as", "completion"], "only with --as user"),
        (["doc", "--url", "127.0.0.1:port"], "not an address"),
        (["doc", "--api-key", "clé"], "API key"),
    ],
    ids=str,
)
def test_a_slip_stops_before_anything_is_sent(warm, server, tmp_path, arguments, error):
    (tmp_path / "empty").mkdir()
    assert error in warm(*arguments, status=2)
    assert not server.requests


def test_a_server_that_is_not_vllm_or_is_down_or_silent(warm, server):
    server.models = ["something else"]
    assert "does not answer as vLLM does" in warm("doc", status=2)
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{other.getsockname()[1]}"
        assert "cannot reach" in warm("doc", "--url", url, status=2)
        other.listen()
        assert "see --timeout" in warm("doc", "--url", url, "--timeout", 0.05, status=2)
