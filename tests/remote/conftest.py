import uuid

import fsspec
import pytest
from buckets import Folder, SeaweedFS

from samestep.remote import bucket as bucket_module


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = SeaweedFS(tmp_path_factory.mktemp("seaweedfs"))
    yield server
    server.stop()


@pytest.fixture
def s3(server, monkeypatch):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()  # a client keeps the keys that it was made with
    server.start()
    server.url = f"s3://bucket/{uuid.uuid4().hex}"
    return server


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "bucket")


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.s3)])
def bucket(request, monkeypatch):
    monkeypatch.setattr(bucket_module, "PAUSES", (0.01,))
    return request.getfixturevalue(request.param)
