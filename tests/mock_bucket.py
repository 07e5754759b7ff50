"""A bucket on loopback that can be slow, fall silent and refuse. It speaks enough of S3 and of Hugging Face's hub."""

import hashlib
import json
import os
import re
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class MockBucket(ThreadingHTTPServer):
    """It holds `s3://bucket`, and the same files as `hf://datasets/a/b`."""

    request_queue_size = 128

    def __init__(self, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint, self.latency = f"http://127.0.0.1:{self.server_port}", latency
        self.objects, self.keys = {}, {"dummy-key"}
        self.requests, self.sent = [], 0  # each one's method and object, and the objects' bytes
        self.fault = lambda method, name: None  # may give a status, or "silence"
        self.closed, self.counting = threading.Event(), threading.Lock()
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def put(self, name, data):
        self.objects[name] = data, hashlib.md5(data).hexdigest(), int(time.time()) + 0.123

    def count(self, method):
        return sum(each == method for each, _ in self.requests)

    def server_close(self):
        self.closed.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        name = re.sub(r"^/bucket/?|^/datasets/a/b/resolve/main/", "", unquote(url.path))
        server.requests.append((self.command, name))
        time.sleep(server.latency)
        if (fault := server.fault(self.command, name)) == "silence":
            self.close_connection = True
            return server.closed.wait()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = re.search(r"Credential=([^/]+)", self.headers.get("Authorization", ""))
        if fault or (key and key[1] not in server.keys):
            code = {403: "AccessDenied", 404: "NoSuchBucket", 503: "SlowDown", None: "ExpiredToken"}[fault]
            return self.answer(fault or 400, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")
        if name.startswith("/api/"):
            files = [
                {"type": "file", "path": path, "size": len(data), "oid": tag}
                for path, (data, tag, _) in server.objects.items()
            ]
            return self.answer(200, json.dumps(files if "/tree/" in name else {"id": "a/b"}))
        if not name:
            return self.answer(200, self.listing(dict(parse_qsl(url.query))))
        if self.command == "PUT":
            if self.headers["If-None-Match"] and name in server.objects:
                return self.answer(412, "<Error><Code>PreconditionFailed</Code></Error>")
            server.put(name, body)
            return self.answer(200)
        if self.command == "DELETE":
            server.objects.pop(name, None)
            return self.answer(204)
        if name not in server.objects:
            return self.answer(404, "<Error><Code>NoSuchKey</Code></Error>")
        data, tag, written = server.objects[name]
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data = memoryview(data)[int(asked[1]) : int(asked[2]) + 1]
        with server.counting:
            server.sent += len(data) if self.command == "GET" else 0
        about = {"ETag": f'"{tag}"', "Last-Modified": formatdate(written, usegmt=True)}
        self.answer(206 if asked else 200, data, about)

    do_HEAD = do_PUT = do_DELETE = do_GET

    def listing(self, query):
        """As MinIO's, it has times in milliseconds, where a HEAD has seconds."""
        prefix, entries = query.get("prefix", ""), {}
        for name, (data, tag, written) in sorted(self.server.objects.copy().items()):
            if not name.startswith(prefix):
                continue
            first, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and query.get("delimiter"):
                entries[f"{first}/"] = f"<CommonPrefixes><Prefix>{prefix}{first}/</Prefix></CommonPrefixes>"
            else:
                at = datetime.fromtimestamp(written, UTC).isoformat()
                about = f'<ETag>"{tag}"</ETag><Size>{len(data)}</Size><LastModified>{at}</LastModified>'
                entries[name] = f"<Contents><Key>{name}</Key>{about}</Contents>"
        return f"<ListBucketResult>{''.join(entries.values())}</ListBucketResult>"

    def answer(self, status, body=b"", headers=None):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
