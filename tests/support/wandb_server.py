"""A stand-in for wandb's server on this machine: enough of its GraphQL and its file stream."""

import contextlib
import gzip
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.runs, self.views = [], {}, {}
        self.history = defaultdict(list)  # by run

    def go_away(self):
        self.shutdown()
        self.server_close()

    def graphql(self, query, given):
        self.requests.append(query)
        if "upsertBucket" in query:
            name = given.get("name") or given["id"]
            run = self.runs.setdefault(name, {})
            run |= {key: value for key, value in given.items() if value is not None}
            project = {"id": "p", "name": run.get("project"), "entity": {"id": "e", "name": "team"}}
            bucket = {"id": name, "name": name, "displayName": name, "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if "upsertView" in query:
            name = given["name"]
            view = self.views[given.get("id") or f"view-{len(self.views)}"] = dict(given)
            view["id"] = next(key for key, each in self.views.items() if each is view)
            return {"upsertView": {"view": {"id": view["id"], "name": name}, "inserted": True}}
        if "allViews" in query:
            found = [view for view in self.views.values() if view["name"] == given["viewName"]]
            return {"project": {"allViews": {"edges": [{"node": view} for view in found]}}}
        if "RunResumeStatus" in query:
            return {"model": {"id": "p", "name": "p", "bucket": self._resumed(given["name"])}}
        teams = {"edges": []}
        return {"viewer": {"id": "u", "entity": "team", "username": "user", "teams": teams}}

    def _resumed(self, name):
        if not (rows := self.history.get(name)):
            return None
        counts = {"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0}
        texts = {"historyTail": json.dumps([json.dumps(rows[-1])]), "eventsTail": "[]"}
        texts |= {"summaryMetrics": "{}", "config": "{}", "wandbConfig": '{"t": 1}'}
        return {"id": name, "name": name, **counts, **texts}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        sent = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        answer = {}
        if self.path.endswith("/file_stream"):
            lines = sent.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.history[self.path.split("/")[-2]] += map(json.loads, lines)
        else:
            answer["data"] = self.server.graphql(sent["query"], sent.get("variables") or {})
        self.reply(answer)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply({})

    def reply(self, answer):
        content = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
