"""A web server for a folder, on the loopback address, with ranges, delay and faults.

As a script, it prints its URL and serves until its input closes.
"""

import argparse
import json
import random
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path).lstrip("/")
        if name == "-counts":
            return self.reply(200, json.dumps([len(server.requests), server.bytes_sent]).encode())
        self.query = dict(parse_qsl(urlsplit(self.path).query))
        server.requests.append((self.command, name))
        server.agents.append(self.headers.get("User-Agent", ""))
        time.sleep(server.delay)
        self.fault = None
        if server.random.random() < server.fault_rate:
            self.fault = server.random.choice(["busy", "error", "dropped", "cut"])
        if self.fault == "dropped":
            self.close_connection = True
            return None
        if status := server.status or {"busy": 429, "error": 503}.get(self.fault):
            return self.reply(status, headers=server.status_headers)
        return self.serve(name)

    def serve(self, name):
        path = self.server.folder / name
        if path.is_dir():
            links = "".join(f'<a href="{quote(each.name)}">' for each in path.iterdir())
            return self.reply(200, links.encode(), {"Content-Type": "text/html"})
        return self.send_file(path) if path.is_file() else self.reply(404)

    def etag(self, path):
        return f'"{path.stat().st_mtime_ns}"'

    def headers_of(self, path):
        return {
            "Content-Type": "application/octet-stream",
            "ETag": self.etag(path),
            "Last-Modified": self.date_time_string(path.stat().st_mtime),
        }

    def send_file(self, path):
        status, headers = path.stat(), self.headers_of(path)
        start, end, code = 0, status.st_size, 200
        if self.headers.get("If-Match", self.etag(path)) != self.etag(path):
            return self.reply(412)
        if self.server.ranges and "Range" in self.headers:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            start, end, code = int(first), min(int(last) + 1, end), 206
            if start >= end:
                return self.reply(416)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{status.st_size}"
        self.start_reply(code, end - start, headers)
        length = (end - start) // (2 if self.fault == "cut" else 1)
        self.close_connection |= self.fault == "cut"
        if self.command == "GET" and length:
            with self.server.lock:
                self.server.bytes_sent += length
            with path.open("rb") as stream:
                self.connection.sendfile(stream, start, length)
        return None

    def start_reply(self, code, length, headers):
        self.send_response(code)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, code, body=b"", headers=None):
        self.start_reply(code, len(body), headers or {})
        if self.command != "HEAD":
            self.wfile.write(body)


class S3(Handler):
    """The part of S3 that reads and writes need. Each folder in the server's is a bucket."""

    def do_PUT(self):
        path = self.server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(200)

    def serve(self, name):
        path = self.server.folder / name
        if "/" in name.rstrip("/"):
            return self.send_file(path) if path.is_file() else self.reply(404)
        folder, slash, start = self.query.get("prefix", "").rpartition("/")
        names = sorted(each.name for each in (path / folder).glob("*"))
        names = [each for each in names if each.startswith(start)]
        first = int(self.query.get("continuation-token", 0))
        last = first + int(self.query.get("max-keys", 1000))
        page = "".join(self.entry(path, folder + slash + each) for each in names[first:last])
        page += f"<IsTruncated>{str(last < len(names)).lower()}</IsTruncated>"
        page += f"<NextContinuationToken>{last}</NextContinuationToken>" * (last < len(names))
        return self.reply(200, f"<ListBucketResult>{page}</ListBucketResult>".encode())

    def entry(self, bucket, key):
        if (path := bucket / key).is_dir():
            return f"<CommonPrefixes><Prefix>{escape(key)}/</Prefix></CommonPrefixes>"
        facts = f"<Size>{path.stat().st_size}</Size><ETag>{self.etag(path)}</ETag>"
        return f"<Contents><Key>{escape(key)}</Key>{facts}</Contents>"


class WebServer(ThreadingHTTPServer):
    """Serves `folder` at `url` inside a `with` block. The settings may be changed as it runs.

    Attributes:
        delay: The seconds before each reply.
        fault_rate: The share of replies that fail or are cut short.
        status: If set, the status of every reply, which then has `status_headers`.
        ranges: Whether Range headers are obeyed.
        requests: The method and the file name of each request so far.
        agents: The User-Agent of each.
    """

    request_queue_size = 512
    block_on_close = False

    def __init__(self, folder, delay=0.0, fault_rate=0.0, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.folder, self.delay, self.fault_rate = Path(folder), delay, fault_rate
        self.status, self.status_headers, self.ranges = None, {}, True
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.agents, self.bytes_sent = [], [], 0
        self.random, self.lock = random.Random(0), threading.Lock()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a client may hang up
            super().handle_error(request, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--delay", type=float, default=0.0)
    parser.add_argument("--fault-rate", type=float, default=0.0)
    with WebServer(**vars(parser.parse_args())) as server:
        print(server.url, flush=True)
        sys.stdin.read()
