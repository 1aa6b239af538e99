"""A server on loopback that answers every request with 429."""

import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.results.layout import OutputLayout
from orchestrator.results.schema import SweepResults
from orchestrator.tracking import commands, logger, upload


class RateLimitingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.request_times.append(time.monotonic())
        self.send_response(429)
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), RateLimitingHandler) as server:
        server.request_times, server.retry_after = [], "3600"
        server.uri = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_prune_check_times_out_once_and_does_not_ask_again(server, sweep_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "_CHECK_TIMEOUT_SECONDS", 3.0)
    results, notices = SweepResults.load(sweep_directory), []
    results.mlflow.tracking_uri = server.uri
    results.save()
    directories = [sweep_directory, shutil.copytree(sweep_directory, sweep_directory.with_name("night-2"))]
    with commands.open_sweep_checker(OutputLayout(tmp_path), notices.append) as check_sweep:
        reasons = list(map(check_sweep, directories))
    assert reasons == [f"MLflow at {server.uri} did not respond in 3 s."] * 2
    assert len(server.request_times) <= 1
    assert notices == [f"Asking MLflow at {server.uri} which sweeps it has."]


def test_log_backs_off_and_says_what_it_waits_for(server, sweep_directory, monkeypatch):
    monkeypatch.setattr(logger, "_FIRST_NOTICE_SECONDS", 0.0)
    monkeypatch.setattr(upload, "REQUEST_TIMEOUT_SECONDS", 60.0)
    server.retry_after, notices = None, []
    _, error = commands.log_sweep(sweep_directory, server.uri, on_notice=notices.append)
    assert "429" in error
    assert server.request_times[2] - server.request_times[1] >= 2
    assert notices[0].startswith(f"Waiting for MLflow at {server.uri}: 0 of 4 runs logged")
