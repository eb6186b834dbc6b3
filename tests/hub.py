"""A Hub in memory. It takes the place of huggingface_hub's transport, so no request leaves the process."""

import base64
import hashlib
import importlib
import json
import re
from collections import defaultdict
from contextlib import contextmanager
from urllib.parse import unquote

from huggingface_hub import constants, get_session, set_client_factory
from huggingface_hub.utils._http import default_client_factory, hf_request_event_hook

# Which package that is depends on the version of huggingface_hub.
httpx = importlib.import_module(type(get_session()).__module__.partition(".")[0])


class Hub:
    def __init__(self):
        self.files = defaultdict(dict)  # By repository and branch.
        self.created, self.commits, self.requests = [], [], []

    def text(self, repo, name="README.md", branch="main"):
        return self.files[repo, branch][name].decode()

    def answer(self, request):
        self.requests.append(request)
        path = unquote(request.url.path)
        if path == "/api/repos/create":
            self.created.append(asked := json.loads(request.read()))
            return httpx.Response(
                200, json={"url": f"{constants.ENDPOINT}/{asked['organization'] or 'me'}/{asked['name']}"}
            )
        if path == "/api/validate-yaml":
            return httpx.Response(200, json={})
        if found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            return self._file(request, *found.groups())
        if found := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/([^/]+)(/.*)?)?", path):
            return getattr(self, f"_{found[2] or 'revision'}")(request, found[1], found[3] or "main")
        return httpx.Response(404)

    def _sha(self, repo, branch):
        content = repr(sorted(self.files[repo, branch].items())).encode()
        self.files[repo, sha := hashlib.sha1(content).hexdigest()] = dict(self.files[repo, branch])
        return sha

    def _file(self, request, repo, branch, name):
        headers = {"X-Repo-Commit": self._sha(repo, branch)}
        if (content := self.files[repo, branch].get(name)) is None:
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers |= {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": str(len(content))}
        return httpx.Response(200, headers=headers, content=content if request.method == "GET" else b"")

    def _revision(self, request, repo, branch):
        siblings = [{"rfilename": name} for name in self.files[repo, branch]]
        return httpx.Response(200, json={"id": repo, "sha": self._sha(repo, branch), "siblings": siblings})

    def _tree(self, request, repo, branch):
        files = self.files[repo, branch] if request.url.path.endswith(branch) else {}
        entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
        return httpx.Response(200, json=entries)

    def _branch(self, request, repo, branch):
        self.files.setdefault((repo, branch), dict(self.files[repo, "main"]))
        return httpx.Response(200, json={})

    def _preupload(self, request, repo, branch):
        files = [
            each | {"uploadMode": "regular", "shouldIgnore": False} for each in json.loads(request.read())["files"]
        ]
        return httpx.Response(200, json={"files": files})

    def _commit(self, request, repo, branch):
        header, *changes = map(json.loads, request.read().splitlines())
        self.commits.append(header["value"] | {"token": request.headers.get("authorization"), **request.url.params})
        for change in changes:
            if change["key"] == "file":
                self.files[repo, branch][change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            else:
                del self.files[repo, branch][change["value"]["path"]]
        sha = self._sha(repo, branch)
        return httpx.Response(200, json={"commitUrl": f"{constants.ENDPOINT}/{repo}/commit/{sha}", "commitOid": sha})


@contextmanager
def mock_hub(monkeypatch, cache):
    hub = Hub()
    for name, value in {"HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "hf_of_the_environment")
    hooks = {"request": [hf_request_event_hook]}
    set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub.answer), event_hooks=hooks))
    try:
        yield hub
    finally:
        set_client_factory(default_client_factory)
