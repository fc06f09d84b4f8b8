"""Enough of the Hub's API, on loopback, for the real client to push and load."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import yaml


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        hub, path = self.server, urlparse(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            yaml.safe_load(json.loads(body)["content"].split("---\n")[1])
            return self.reply({"errors": [], "warnings": []})
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'user'}/{request['name']}"
            if name not in hub.repositories and (request.get("private") or request.get("visibility") == "private"):
                hub.private.add(name)
            hub.repositories.setdefault(name, {})
            return self.reply({"url": f"{hub.endpoint}/{name}"})
        name, action = re.fullmatch(r"/api/models/(.+)/(preupload|commit)/.+", path).groups()
        if action == "preupload":
            return self.reply(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for f in json.loads(body)["files"]
                    ]
                }
            )
        if name.endswith("refused"):
            return self.reply({"error": "You cannot write here"}, 403)
        if name.endswith("interrupted"):
            return self.connection.close()
        for item in map(json.loads, body.splitlines()):
            if item["key"] == "file":
                hub.repositories[name][item["value"]["path"]] = base64.b64decode(item["value"]["content"])
            elif item["key"] == "deletedFile":
                del hub.repositories[name][item["value"]["path"]]
        hub.commits.append((name, dict(hub.repositories[name])))
        commit = commit_of(hub.repositories[name])
        return self.reply({"commitUrl": f"{hub.endpoint}/{name}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        files = self.server.repositories.get(name)
        if files is None:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        commit = commit_of(files)
        if re.fullmatch(r"/tree/[^/]+", rest):
            return self.reply(
                [
                    {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for file, data in files.items()
                ]
            )
        if not rest.startswith(("/resolve", "/tree")):
            siblings = [{"rfilename": file} for file in files]
            return self.reply({"id": name, "sha": commit, "private": name in self.server.private, "siblings": siblings})
        data = files.get(rest.split("/", 3)[-1])
        if data is None:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.reply(data, ETag=f'"{hashlib.sha1(data).hexdigest()}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


@contextmanager
def loopback_hub():
    """Repositories whose names end in `refused` or `interrupted` fail to commit."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repositories, hub.private, hub.endpoint = {}, set(), f"http://127.0.0.1:{hub.server_port}"
        hub.commits = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
