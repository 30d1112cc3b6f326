"""A loopback HTTP server that implements the Kaggle endpoints that kensemble calls through the real clients."""

import json
import os
import socket
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

TOKEN = "dummy-token-3f9a1c"
REFRESHED_TOKEN = "dummy-refreshed-77b2"
DROP_RESPONSE = "drop response"  # process the request, then close the connection
DROP_REQUEST = "drop request"  # report success without processing the request
PAGE_SIZE = 50


class Request(NamedTuple):
    method: str  # the endpoint's name, or PUT for an upload
    body: object
    authorization: str | None


class FakeKaggle:
    """The server's state.

    `faults[method]` is a queue of responses that replace the normal one: an HTTP status, a tuple
    (status, body, headers), DROP_RESPONSE or DROP_REQUEST.
    """

    def __init__(self, url):
        self.url = url
        self.requests = []
        self.faults = defaultdict(list)
        self.rejected_tokens = set()
        self.submissions = []
        self.blobs = {}
        self.files = {}  # (slug, version, path) -> bytes
        self.latest_version = 3
        self.competition = {}
        self.limits = {"numToday": 1, "numTotal": 9, "numAllowedNow": 4}
        self.outcome = {"status": "COMPLETE", "publicScore": "0.875"}
        self.pending_poll_count = 1
        self.sleep_seconds = []  # the client's delays, recorded instead of slept

    def get_request_bodies(self, method):
        return [request.body for request in self.requests if request.method == method]

    def count_requests(self, method):
        return len(self.get_request_bodies(method))

    def add_submission(self, content=b"", **fields):
        ref = 1000 + len(self.submissions)
        date = f"2026-01-01T00:{ref // 60 % 60:02}:{ref % 60:02}.5Z"
        self.submissions.append({"ref": ref, "date": date, "totalBytes": len(content), **self.outcome, **fields})
        self.blobs[str(ref)] = content
        return {"ref": ref, "message": "Successfully submitted"}

    def handle_request(self, method, body):
        """Return a JSON body, the bytes of a download, or None for 404."""
        match method:
            case "GenerateAccessToken":
                return {"token": REFRESHED_TOKEN, "expiresIn": 3600}
            case "GetCompetition":
                return self.competition
            case "GetSubmissionLimits":
                return self.limits
            case "StartSubmissionUpload":
                return {"token": body["fileName"], "createUrl": f"{self.url}/blob/{body['fileName']}"}
            case "CreateSubmission" | "CreateCodeSubmission":
                file_name = body.get("blobFileTokens") or body["fileName"]
                content = self.blobs.get(file_name, b"")
                return self.add_submission(content, fileName=file_name, description=body["submissionDescription"])
            case "ListSubmissions":
                return self._list_submissions(offset=int(body.get("pageToken") or 0))
            case "GetKernel":
                return {"metadata": {"currentVersionNumber": self.latest_version}}
            case "GetDataset":
                return {"currentVersionNumber": self.latest_version}
            case "DownloadSubmission":
                return self.blobs.get(str(body["submissionId"]))
            case "DownloadKernelOutput":
                return self.files.get((body["kernelSlug"], body["versionNumber"], body["filePath"]))
            case "DownloadDataset":
                return self.files.get((body["datasetSlug"], body["datasetVersionNumber"], body["fileName"]))

    def _list_submissions(self, offset):
        submissions = self.submissions[::-1]
        if submissions and self.pending_poll_count and self.count_requests("CreateSubmission"):
            self.pending_poll_count -= 1
            submissions[0] = {key: value for key, value in submissions[0].items() if key not in self.outcome}
        page = {"submissions": submissions[offset : offset + PAGE_SIZE]}
        if len(submissions) > offset + PAGE_SIZE:
            page["nextPageToken"] = str(offset + PAGE_SIZE)
        return page


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        kaggle = self.server.kaggle
        last_segment = self.path.rpartition("/")[2]
        data = self.rfile.read(int(self.headers["Content-Length"]))
        authorization = self.headers["Authorization"]
        if self.command == "PUT":
            request = Request("PUT", data, authorization)
        else:
            request = Request(last_segment, json.loads(data), authorization)
        kaggle.requests.append(request)

        faults = kaggle.faults[request.method]
        fault = faults.pop(0) if faults else None
        if authorization and authorization.removeprefix("Bearer ") in kaggle.rejected_tokens:
            fault = 401
        if isinstance(fault, int):
            return self.respond(fault, {"error": {"code": fault, "message": f"rejected for {authorization}"}})
        if isinstance(fault, tuple):
            return self.respond(*fault)
        if fault == DROP_REQUEST:
            return self.respond(200, {"ref": 77, "message": "Successfully submitted"})
        if request.method == "PUT":
            kaggle.blobs[last_segment] = data
            return self.respond(200, {})

        body = kaggle.handle_request(request.method, request.body)
        if fault == DROP_RESPONSE:
            return self.connection.shutdown(socket.SHUT_RDWR)
        if body is None:
            return self.respond(404, {"code": 404, "message": "Not found"})
        if isinstance(body, bytes):
            kaggle.blobs["download"] = body
            return self.respond(302, {}, {"Location": f"{kaggle.url}/blob/download"})
        return self.respond(200, body)

    do_PUT = do_POST

    def do_GET(self):
        self.respond(200, self.server.kaggle.blobs["download"])

    def respond(self, status, body, headers=()):
        content_type = "text/csv"
        if not isinstance(body, bytes):
            content_type = "application/json"
            body = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": content_type, "Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_fake_kaggle(monkeypatch, home_directory):
    """Run the server with dummy credentials and no delays. A connection to any other address fails the test."""
    for name in list(os.environ):
        if name.startswith(("KAGGLE", "COLAB", "TBE_", "XDG_CONFIG")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    environment = {
        "HOME": home_directory,
        "USERPROFILE": home_directory,
        "KAGGLE_CONFIG_DIR": home_directory,
        "KAGGLEHUB_CACHE": home_directory / "hub",
        "KAGGLE_API_TOKEN": TOKEN,
        "KAGGLE_API_ENVIRONMENT": "TEST",
        "NO_PROXY": "*",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    kaggle_env = pytest.importorskip("kagglesdk.kaggle_env")

    server = ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler)
    kaggle = FakeKaggle(f"http://127.0.0.1:{server.server_port}")
    server.kaggle = kaggle
    blocked_addresses = []
    real_getaddrinfo = socket.getaddrinfo

    def resolve_server_only(host, port, *arguments, **options):
        if (host, port) != server.server_address:
            blocked_addresses.append((host, port))
            raise OSError(f"{host}:{port} is not the fake Kaggle server")
        return real_getaddrinfo(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_server_only)
    monkeypatch.setitem(kaggle_env._env_to_endpoint, kaggle_env.KaggleEnv.TEST, kaggle.url)
    monkeypatch.setattr("kensemble.kaggle.session.sleep", kaggle.sleep_seconds.append)
    monkeypatch.setattr("kensemble.commands.submit.sleep", kaggle.sleep_seconds.append)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield kaggle
    finally:
        server.shutdown()
        server.server_close()
    assert not blocked_addresses
