"""Each URL has a local path that stands for it, and from which it can be told. All other code knows only paths."""

import os
import re
from pathlib import Path

from samestep.errors import UserError

_URL = re.compile(r"([A-Za-z][\w+.-]*)://([^/]*)/?(.*)", re.DOTALL)
_MANGLED = re.compile(r"\w{2,}:(/[^/]|:)")
_NO_HOST = "_"  # as in file:///mnt/runs


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(_URL.fullmatch(value))


def root() -> Path:
    return Path(os.environ.get("SAMESTEP_LOCAL") or "outputs").expanduser().resolve() / ".remote"


def check(key: str, value: object) -> None:
    if _MANGLED.match(str(value)):
        raise UserError(
            f"{key} is neither a folder nor a URL such as s3://bucket/runs. Give a URL as text, since a Path drops "
            "one of its slashes, and chain none with '::'."
        )
    if not (is_url(value) and (parts := _URL.fullmatch(str(value)))):
        return
    protocol, host, path = parts.groups()
    # A secret may hold a slash, and so reach into the path. The value is not shown.
    if (
        "?" in host + path
        or re.search(r":.*@", f"{host}/{path}")
        or (protocol.startswith(("s3", "gs", "gcs", "http")) and "@" in host)
    ):
        raise UserError(
            f"{key} has a login or a query in its URL, which the run's config would keep. Give credentials through "
            "the environment, as in AWS_ACCESS_KEY_ID, or through the provider's own files."
        )
    if ".." in [host, *path.split("/")] or not (host or path):
        raise UserError(f"{key}={value} must name a bucket and a folder in it, without '..'.")


def local_path(value: object) -> Path:
    """The path itself, or the one that stands for a URL."""
    if not (parts := _URL.fullmatch(str(value))):
        return Path(str(value)).expanduser()
    protocol, host, path = parts.groups()
    return root() / protocol / (host or _NO_HOST) / path.lstrip("/")


def url_of(path: Path) -> str | None:
    """None for a path that is only itself."""
    if ".remote" not in path.parts or not path.is_relative_to(base := root()):
        return None
    match path.relative_to(base).parts:
        case (protocol, host, *names):
            return "/".join([f"{protocol}://{'' if host == _NO_HOST else host}", *names])
    return None


def shown(path: Path) -> str:
    """As the user knows it."""
    return url_of(path) or str(path)
