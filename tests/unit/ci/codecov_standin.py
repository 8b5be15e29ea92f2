"""A loopback stand-in for Codecov's upload API.

Reports are stored, never processed: a pass here says nothing of how Codecov would read them.
"""

import base64
import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_UPLOADS = re.compile(r"/upload/\w+/[^/]+::::[^/]+/upload-coverage|/upload/test_results/v1")


class Codecov(ThreadingHTTPServer):
    """Set `statuses` to answer with those first, or `hang` to answer nothing."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.statuses = []
        self.hang = False
        self.closing = threading.Event()
        self.posts = []  # of (path, Authorization header, body)
        self.files = []  # the text of each stored file


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, self.headers["Authorization"], self._body()))
        if self.server.hang:
            self.server.closing.wait()
        elif self.server.statuses:
            self._reply(self.server.statuses.pop(0), {"detail": "as the test wishes"})
        elif _UPLOADS.fullmatch(self.path):
            self._reply(201, {"raw_upload_location": f"{self.server.url}/storage"})
        else:
            self._reply(404, {"detail": "no such route"})

    def do_PUT(self):
        body = self._body()
        for file in body.get("coverage_files", []) + body.get("test_results_files", []):
            self.server.files.append(zlib.decompress(base64.b64decode(file["data"])).decode())
        self._reply(200, {})

    def _body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def _reply(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass
