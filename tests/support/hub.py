"""A stand-in for the Hub on the loopback address, for the real `huggingface_hub` client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import HfFileSystem, constants, hf_api


class Refusal(Exception):
    def __init__(self, status, code=None):
        self.status, self.code = status, code


class Hub:
    def __init__(self):
        self.refs = {}  # repo -> branch -> commit
        self.commits = {}  # commit -> path -> content
        self.gated = set()
        self.sent = {}  # path -> bytes served

    def add(self, repo, files, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.refs.setdefault(repo, {})[branch] = commit
        return commit

    def resolve(self, repo, revision):
        if repo not in self.refs:
            raise Refusal(401, "RepoNotFound")
        commit = self.refs[repo].get(revision or "main", revision)
        if commit not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return commit, self.commits[commit]

    def answer(self, method, path, headers, body):
        """Status, headers and body."""
        if match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            return self._file(method, *map(unquote, match.groups()), headers.get("Range"))
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?", path):
            repo, verb, revision, _ = match.groups()
            commit, files = self.resolve(repo, revision and unquote(revision))
            if verb in (None, "revision"):
                return 200, {}, {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            names = files if verb == "tree" else [n for n in parse_qs(body.decode()).get("paths", []) if n in files]
            return 200, {}, [{"type": "file", "path": n, "size": len(files[n]), "oid": _oid(files[n])} for n in names]
        raise Refusal(404)

    def _file(self, method, repo, revision, name, byte_range):
        commit, files = self.resolve(repo, revision)
        if repo in self.gated:
            raise Refusal(403, "GatedRepo")
        if name not in files:
            raise Refusal(404, "EntryNotFound")
        content, status = files[name], 200
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_oid(content)}"'}
        if byte_range:
            first, last = byte_range.removeprefix("bytes=").split("-")
            content, status = content[int(first) : int(last) + 1 if last else None], 206
        if method == "GET":
            self.sent[name] = self.sent.get(name, 0) + len(content)
        return status, headers, content


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, headers, content = self.server.hub.answer(
                self.command, urlsplit(self.path).path, self.headers, body
            )
        except Refusal as refusal:
            status, content = refusal.status, {"error": refusal.code or "refused"}
            headers = {"X-Error-Code": refusal.code} if refusal.code else {}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *args):
        pass


@contextmanager
def serving(hub, monkeypatch, cache):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub, hub.url = hub, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        try:
            yield hub
        finally:
            server.shutdown()
            HfFileSystem.clear_instance_cache()
