"""A stand-in for W&B's server on this machine: enough of it for the real client to start and resume runs."""

import json
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

HISTORY = "wandb-history.jsonl"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("/file_stream"):
            answer, sent = {}, body.get("files", {}).get(HISTORY, {"offset": 0, "content": []})
            lines = self.server.histories[self.path.split("/")[-2]]
            lines.update(enumerate(sent["content"], sent["offset"]))  # A line replaces one of its number.
        else:
            answer = {"data": self._answer(body["query"], body.get("variables") or {})}
        self._send(json.dumps(answer).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self._send(b"")

    def _send(self, content):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _answer(self, query, variables):
        name, project = variables.get("name"), {"name": "packlight", "entity": {"name": "team"}}
        if "upsertBucket(" in query:
            return {
                "upsertBucket": {"bucket": {"id": name or variables["id"], "name": name, "project": project}}
            }
        if "createRunFiles" in query:
            files = [
                {"name": one, "uploadUrl": f"http://{self.headers['Host']}/"} for one in variables["files"]
            ]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if "createArtifact(" in query:  # As if it had the artifact already.
            return {"createArtifact": {"artifact": {"id": "1", "state": "COMMITTED", "artifactSequence": {}}}}
        if "historyTail" in query:
            lines = self.server.histories.get(name)
            run = lines and {
                **{
                    "name": name,
                    "historyLineCount": len(lines),
                    "historyTail": json.dumps([lines[max(lines)]]),
                },
                **{"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]", "summaryMetrics": "{}"},
                **{"config": "{}", "wandbConfig": '{"t": 1}'},
            }
            return {"model": {**project, "bucket": run or None}}
        viewer = {"id": "1", "entity": "team", "username": "team", "teams": {"edges": []}}
        return {"viewer": viewer, "project": None}

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    """Gives its address, and by run the lines of history that it holds, by their numbers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.histories = defaultdict(dict)
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.histories
        finally:
            server.shutdown()
