"""A stand-in for the Hub on the loopback address, for the real `huggingface_hub` client."""

import hashlib
import json
import re
import threading
from base64 import b64decode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import HfFileSystem, ModelCard, constants, hf_api
from transformers.utils.hub import hf_api as transformers_hf_api


class Refusal(Exception):
    def __init__(self, status, code=None):
        self.status, self.code = status, code


class Hub:
    def __init__(self):
        self.refs = {}  # repo -> branch -> commit
        self.commits = {}  # commit -> path -> content
        self.gated = set()
        self.sent = {}  # path -> bytes served
        self.private = set()
        self.objects = {}  # sha256 -> content, uploaded but perhaps never committed
        self.faults = []  # (part of a path, status or "drop", how many times)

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

    def files(self, repo, branch="main"):
        return self.resolve(repo, branch)[1]

    def fault_for(self, path):
        for index, (part, fault, times) in enumerate(self.faults):
            if part in path and times:
                self.faults[index] = (part, fault, times - 1)
                return fault
        return None

    def answer(self, method, path, headers, body):
        """Status, headers and body. Only the token "writer" may write, and only under acme/."""
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("writer", "reader") and any(f"/{repo}/" in path + "/" for repo in self.private):
            raise Refusal(401, "RepoNotFound")
        if path == "/api/validate-yaml":
            metadata = ModelCard(json.loads(body)["content"]).data.to_dict()
            languages = [metadata.get("language", [])]
            if metadata.get("license") == "unheard-of" or any(
                x is False or False in x for x in languages if not isinstance(x, str)
            ):
                return 400, {}, {"errors": [{"message": '"license" or "language" is not allowed'}], "warnings": []}
            return 200, {}, {}
        if path.startswith("/lfs/"):
            assert path.endswith(hashlib.sha256(body).hexdigest())
            self.objects[path.removeprefix("/lfs/")] = body
            return 200, {}, {}
        if path == "/api/repos/create":
            request = json.loads(body)
            return self._write(token, f"{request['organization'] or 'acme'}/{request['name']}", "create", None, request)
        if match := re.fullmatch(r"/([^/]+/[^/]+)\.git/info/lfs/objects/batch", path):
            return self._write(token, match[1], "batch", None, json.loads(body))
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)/(auth-check|branch|preupload|commit)/(.+)", path):
            lines = [json.loads(line) for line in body.splitlines()]
            return self._write(token, match[1], match[2], unquote(match[3]), lines)
        if match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            return self._file(method, *map(unquote, match.groups()), headers.get("Range"))
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?", path):
            repo, verb, revision, _ = match.groups()
            commit, files = self.resolve(repo, revision and unquote(revision))
            if verb in (None, "revision"):
                return (
                    200,
                    {},
                    {
                        "id": repo,
                        "sha": commit,
                        "private": repo in self.private,
                        "gated": "manual" if repo in self.gated else False,
                        "siblings": [{"rfilename": name} for name in files],
                    },
                )
            names = files if verb == "tree" else [n for n in parse_qs(body.decode()).get("paths", []) if n in files]
            return 200, {}, [{"type": "file", "path": n, "size": len(files[n]), "oid": _oid(files[n])} for n in names]
        raise Refusal(404)

    def _write(self, token, repo, verb, branch, request):
        if token != "writer" or not repo.startswith("acme/"):
            raise Refusal(403 if token in ("writer", "reader") else 401)
        if verb == "create":
            if repo in self.refs:
                return 409, {}, {"url": f"{self.url}/{repo}", "error": "exists"}
            self.add(repo, {".gitattributes": b""})
            self.private |= {repo} if request.get("private") or request.get("visibility") == "private" else set()
            return 200, {}, {"url": f"{self.url}/{repo}"}
        if verb == "branch":
            self.refs[repo].setdefault(branch, self.refs[repo]["main"])
        if verb == "preupload":
            modes = {f["path"]: "lfs" if f["path"].endswith(".safetensors") else "regular" for f in request[0]["files"]}
            return 200, {}, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
        if verb == "batch":
            for wanted in (item for item in request["objects"] if item["oid"] not in self.objects):
                wanted["actions"] = {"upload": {"href": f"{self.url}/lfs/{wanted['oid']}"}}
            return 200, {}, {"objects": request["objects"]}
        return 200, {}, self._commit(repo, branch, request) if verb == "commit" else {}

    def _commit(self, repo, branch, lines):
        head, files = self.resolve(repo, branch)
        if lines[0]["value"].get("parentCommit", head) != head:
            raise Refusal(412)
        files = dict(files)
        for kind, value in ((line["key"], line["value"]) for line in lines[1:]):
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = self.objects[value["oid"]] if kind == "lfsFile" else b64decode(value["content"])
        commit = self.add(repo, files, branch)
        return {"commitUrl": f"{self.url}/{repo}/commit/{commit}", "commitOid": commit}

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
        size, fault = int(self.headers.get("Content-Length", 0)), self.server.hub.fault_for(self.path)
        body = self.rfile.read(size // 2 if fault == "drop" else size)
        if fault == "drop":
            return
        try:
            if fault:
                raise Refusal(fault)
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
        for client in (hf_api.api, transformers_hf_api()):  # both are made once, and keep their endpoint
            monkeypatch.setattr(client, "endpoint", hub.url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        try:
            yield hub
        finally:
            server.shutdown()
            HfFileSystem.clear_instance_cache()
