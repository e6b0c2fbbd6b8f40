"""A stand-in for the Hugging Face Hub on 127.0.0.1, which speaks the Hub's HTTP API to the real client.

It stores large files through Git LFS. The real Hub also offers Xet, which the client is told not to use here.
"""

import base64
import hashlib
import json
import os
import re
import socket
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import yaml
from huggingface_hub import constants, hf_api

USER, WRITE_TOKEN, READ_TOKEN = "my-name", "hf_" + "w" * 34, "hf_" + "r" * 34
REPO = r"(?P<repo_id>[\w.-]+/[\w.-]+)"


class Refusal(Exception):
    """Its arguments are the status, the message and the Hub's error code."""


@dataclass
class Repo:
    private: bool = False
    files: dict = field(default_factory=dict)
    commits: list = field(default_factory=list)

    @property
    def sha(self):
        return hashlib.sha1(repr((self.commits, self.files)).encode()).hexdigest()


def oid(name, content):
    if name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Hub:
    """`before_commit` runs on each commit, and may raise a `Refusal`."""

    def __init__(self):
        self.repos, self.blobs, self.requests, self.url = {}, {}, [], None
        self.before_commit = lambda: None
        self._routes = {
            "POST /api/repos/create": self._create,
            "POST /api/validate-yaml": self._validate,
            f"GET /api/models/{REPO}/auth-check/write": self._check_write,
            f"GET /api/models/{REPO}/tree/[^/]+(?:/(?P<folder>.+))?": self._tree,
            f"GET /api/models/{REPO}(?:/revision/[^/]+)?": self._info,
            f"POST /api/models/{REPO}/preupload/main": self._preupload,
            f"POST /{REPO}\\.git/info/lfs/objects/batch": self._batch,
            "PUT /lfs/(?P<name>[0-9a-f]+)": self._store,
            f"POST /api/models/{REPO}/commit/main": self._commit,
            f"(?:GET|HEAD) /{REPO}/resolve/[^/]+/(?P<name>.+)": self._download,
        }

    def add(self, repo_id, folder=None, **options):
        """A repository that exists already, with the files of `folder`."""
        files = {path.name: path.read_bytes() for path in (Path(folder).iterdir() if folder else ())}
        self.repos[repo_id] = Repo(**{"files": files} | options)
        return repo_id

    def answer(self, request, token, body):
        self.requests.append(request)
        for pattern, route in self._routes.items():
            if found := re.fullmatch(pattern, request):
                return route(token, body, **found.groupdict())
        raise Refusal(404, "Sorry, we can't find the page you are looking for.", None)

    def _readable(self, token, repo_id):
        repo = self.repos.get(repo_id)
        if repo is None or (repo.private and token not in (READ_TOKEN, WRITE_TOKEN)):
            raise Refusal(404, "Repository not found", "RepoNotFound")
        return repo

    def _check_write(self, token, body, repo_id):
        if token not in (READ_TOKEN, WRITE_TOKEN):
            raise Refusal(401, "Invalid username or password.", None)
        if token != WRITE_TOKEN or not repo_id.startswith(f"{USER}/"):
            raise Refusal(403, f"You don't have the rights to write to {repo_id}", None)
        return {}

    def _create(self, token, body):
        options = json.loads(body)
        self._check_write(token, body, repo_id := f"{options['organization'] or USER}/{options['name']}")
        reply = {"url": f"{self.url}/{repo_id}"}
        if repo_id in self.repos:
            return 409, {}, reply | {"error": "You already created this model repo"}
        self.add(repo_id, private=options.get("visibility") == "private", files={".gitattributes": b"*.safetensors"})
        return reply

    def _validate(self, token, body):
        """Like the real Hub, this refuses a `base_model` that is not a hub id."""
        found = re.match(r"---\n(.*?)\n---\n", json.loads(body)["content"], re.DOTALL)
        base = (yaml.safe_load(found[1]) if found else {}).get("base_model", "a/b")
        return {} if re.fullmatch(REPO, base) else (400, {}, {"errors": [{"message": '"base_model" is not valid.'}]})

    def _info(self, token, body, repo_id):
        repo = self._readable(token, repo_id)
        siblings = [{"rfilename": name} for name in repo.files]
        return {"id": repo_id, "private": repo.private, "sha": repo.sha, "siblings": siblings}

    def _tree(self, token, body, repo_id, folder):
        files = self._readable(token, repo_id).files
        names = [name for name in files if not folder or name.startswith(f"{folder}/")]
        if folder and not names:
            raise Refusal(404, f"{folder} does not exist", "EntryNotFound")
        return [{"type": "file", "path": name, "size": len(files[name]), "oid": oid("", files[name])} for name in names]

    def _preupload(self, token, body, repo_id):
        self._check_write(token, body, repo_id)
        files = self._readable(token, repo_id).files
        return {
            "files": [
                {"path": name, "uploadMode": "lfs" if name.endswith(".safetensors") else "regular"}
                | {"shouldIgnore": False, "oid": oid(name, files[name]) if name in files else None}
                for name in (file["path"] for file in json.loads(body)["files"])
            ]
        }

    def _batch(self, token, body, repo_id):
        self._check_write(token, body, repo_id)
        objects = json.loads(body)["objects"]
        for missing in (one for one in objects if one["oid"] not in self.blobs):
            missing["actions"] = {"upload": {"href": f"{self.url}/lfs/{missing['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def _store(self, token, body, name):
        if hashlib.sha256(body).hexdigest() != name:
            raise Refusal(400, "The content does not match its hash.", None)
        self.blobs[name] = body
        return {}

    def _commit(self, token, body, repo_id):
        self._check_write(token, body, repo_id)
        self.before_commit()
        repo, (header, *operations) = self._readable(token, repo_id), map(json.loads, body.splitlines())
        files = dict(repo.files)
        for kind, value in ((operation["key"], operation["value"]) for operation in operations):
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                is_large = kind == "lfsFile"
                files[value["path"]] = self.blobs[value["oid"]] if is_large else base64.b64decode(value["content"])
        repo.files = files
        repo.commits.append((header["value"]["summary"], [operation["value"]["path"] for operation in operations]))
        return {"commitUrl": f"{self.url}/{repo_id}/commit/{repo.sha}", "commitOid": repo.sha}

    def _download(self, token, body, repo_id, name):
        repo = self._readable(token, repo_id)
        if name not in repo.files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.sha}, {"error": "Entry not found"}
        return 200, {"X-Repo-Commit": repo.sha, "ETag": f'"{oid(name, repo.files[name])}"'}, repo.files[name]


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            reply = self.server.hub.answer(f"{self.command} {unquote(urlsplit(self.path).path)}", token, body)
        except Refusal as refusal:
            status, message, code = refusal.args
            reply = status, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}), {"error": message}
        status, headers, content = reply if isinstance(reply, tuple) else (200, {}, reply)
        if not isinstance(content, bytes):
            content, headers["Content-Type"] = json.dumps(content).encode(), "application/json"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass


@contextmanager
def running():
    """Point huggingface_hub at a new stand-in, with an empty cache and a token that may write as `USER`."""
    hub, server, resolve = Hub(), ThreadingHTTPServer(("127.0.0.1", 0), Handler), socket.getaddrinfo
    server.hub, hub.url = hub, f"http://127.0.0.1:{server.server_port}"

    def resolve_only_this_machine(host, *args, **kwargs):
        assert host in (None, "127.0.0.1", "localhost", socket.gethostname()), f"A test tried to reach {host}."
        return resolve(host, *args, **kwargs)

    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        shared = {"HF_HUB_CACHE": f"{home}/hub", "HF_TOKEN_PATH": f"{home}/token"}
        variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITE_TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
        # The library read the environment when it was imported.
        settings = {"ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        stack.enter_context(mock.patch.dict(os.environ, shared | variables))
        stack.enter_context(mock.patch.multiple(constants, **shared | settings))
        stack.enter_context(mock.patch.object(hf_api.api, "endpoint", hub.url))
        stack.enter_context(mock.patch.object(socket, "getaddrinfo", resolve_only_this_machine))
        stack.enter_context(mock.patch("transformers.utils.hub._hf_api", None))  # It caches a client.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.server_close)
        stack.callback(server.shutdown)
        yield hub


def for_test(request):
    """Run a stand-in until the end of the test. A page of the manual that pushes calls this in its `prepare`."""
    stack = ExitStack()
    request.addfinalizer(stack.close)
    return stack.enter_context(running())
