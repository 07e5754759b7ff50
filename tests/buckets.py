"""Two buckets for the same tests: a file system that needs no server, and a real S3 server on loopback."""

import json
import os
import shutil
import socket
import subprocess
import urllib.request
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import fsspec
import pytest
from clusters import until
from harness import Run

from samestep.remote.__main__ import copy_run

KEY, SECRET = "dummy-access-key", "dummy-secret-key"


class Storage:
    url: str

    def objects(self):
        """Everything below `url`, by name."""
        system, path = fsspec.url_to_fs(self.url + "/", use_listings_cache=False)
        return {name.removeprefix(path).lstrip("/"): system.cat_file(name) for name in system.find(path)}

    def put(self, name, data):
        with fsspec.open(f"{self.url}/{name}", "wb", use_listings_cache=False) as file:
            file.write(data)

    def remove(self, name):
        system, path = fsspec.url_to_fs(f"{self.url}/{name}", use_listings_cache=False)
        system.rm(path, recursive=True)

    def run(self, name="run"):
        """A copy of what the bucket holds of a run."""
        folder = Path(os.environ["SAMESTEP_OUTPUTS"]).with_name(f"copy-{uuid.uuid4().hex}")
        copy_run(name if "://" in name else f"{self.url}/{name}", folder)
        return Run(folder)


class Folder(Storage):
    """It is reached through a link, which leads to a plain file during an outage."""

    def __init__(self, home):
        self.home, self.url = home, f"file://{home}/link/runs"
        (home / "up").mkdir(parents=True)
        (home / "down").touch()
        self.start()

    def start(self):
        self._link("up")

    def stop(self):
        self._link("down")

    def _link(self, name):
        (self.home / "new").symlink_to(name)
        (self.home / "new").replace(self.home / "link")


class SeaweedFS(Storage):
    def __init__(self, home):
        if not shutil.which("weed"):
            pytest.fail("SeaweedFS's `weed` is not on the PATH. `make test-s3` fetches it.", False)
        self.home, self.process = home, None
        with ExitStack() as held:
            names = [
                f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
            ]
            self.ports = {
                name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                for name in names
            }
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
        (home / "users.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        if self.process:
            return
        line = ["weed", "server", "-s3", f"-dir={self.home}", f"-s3.config={self.home}/users.json"]
        line += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
        line += ["-master.telemetry=false", "-master.electionTimeout=200ms", "-master.volumeSizeLimitMB=256"]
        line += ["-volume.max=100", "-volume.preStopSeconds=0", "-volume.minFreeSpace=100MiB"]
        line += [f"-{name}={port}" for name, port in self.ports.items()]
        with (self.home / "log").open("a") as log:
            self.process = subprocess.Popen(line, cwd=self.home, stdout=log, stderr=log)
        until(self._takes_objects, (self.home / "log").read_text, 120)

    def _takes_objects(self):
        with suppress(Exception):
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"{self.endpoint}/status", timeout=5).close()
            system = fsspec.filesystem("s3", endpoint_url=self.endpoint, use_listings_cache=False)
            if not system.exists("bucket"):
                system.mkdir("bucket")
            system.pipe_file("bucket/ready", bytes(2**16))
            return True

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait()
            self.process = None


def new_machine():
    """With an empty disk."""
    shutil.rmtree(os.environ["SAMESTEP_LOCAL"], ignore_errors=True)
