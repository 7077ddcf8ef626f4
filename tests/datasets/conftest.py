import hashlib
import io
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tipi.data.download import Download
from tipi.data.published import FILES


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host, asked = self.server, self.headers["Range"]
        host.requests.append((self.path[1:], asked))
        host.agents.add(self.headers["User-Agent"])
        host.before_answering()
        if host.refusals:
            status, wait = host.refusals.pop(0)
            self.send_response(status)
            self.send_header("Retry-After", wait)
            return self.end_headers()
        body = host.files.get(self.path[1:])
        if body is None:
            return self.send_error(404)
        start = int(asked.removeprefix("bytes=")[:-1]) if asked and host.ranges else 0
        if start >= len(body):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.send_header("Content-Type", host.content_type)
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        return self.wfile.write(body[start:][: host.cuts.pop(0) if host.cuts else None])

    def log_message(self, *_):
        pass


class Host(ThreadingHTTPServer):
    """A loopback file server. `cuts` lists how many bytes each next answer sends before closing.

    `refusals` lists the status and the Retry-After of the answers that come before those.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.cuts = {}, [], []
        self.agents, self.refusals, self.waits = set(), [], []
        self.ranges, self.content_type = True, "application/octet-stream"
        self.before_answering = lambda: None

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def offer(self, name, body):
        self.files[name] = body
        return Download(self.url(name), len(body), hashlib.md5(body).hexdigest())


@pytest.fixture(autouse=True)
def host(monkeypatch):
    """Every published file's address is turned to this server, so no test can leave the machine."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Host() as server:
        monkeypatch.setattr("tipi.data.download.sleep", server.waits.append)
        for name, file in FILES.items():
            monkeypatch.setitem(FILES, name, replace(file, url=server.url(name)))
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def tar():
    def pack(members, mode="w"):
        """`members` maps each name to its bytes, or to the (type, target) of a link."""
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode=mode) as archive:
            for name, content in members.items():
                info = tarfile.TarInfo(name)
                if isinstance(content, bytes):
                    info.size = len(content)
                    archive.addfile(info, io.BytesIO(content))
                else:
                    info.type, info.linkname = content
                    archive.addfile(info)
        return buffer.getvalue()

    return pack
