"""Each kind of bucket, as a real client and a server on the loopback address."""

import os

import fsspec
import pytest
from bucket_servers import GoogleStorage, Pages, files_below
from web_server import WebServer


@pytest.fixture(params=["http", "gs", "s3", "memory"])
def bucket(request, tmp_path, monkeypatch):
    """A URL, its storage options, and a function that makes it hold what `tmp_path` holds."""
    if request.param == "http":
        with WebServer(tmp_path, handler=Pages) as server:
            yield server.url, None, lambda: None
    elif request.param == "gs":
        # gcsfs's default class would ask Google itself what kind of bucket this is.
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        assert fsspec.get_filesystem_class("gs").__module__ == "gcsfs.core"
        with WebServer(tmp_path, handler=GoogleStorage) as server:
            yield "gs://data", {"token": "anon", "project": "x", "endpoint_url": server.url}, bool
    else:
        options, url = {}, f"{request.param}://{os.urandom(8).hex()}"
        if request.param == "s3":
            options = request.getfixturevalue("s3_options")
        client = fsspec.filesystem(request.param, **options)
        client.mkdir(url)

        def upload():
            files = files_below(tmp_path)
            client.pipe({f"{url}/{key}": path.read_bytes() for key, path in files.items()})

        yield url, options, upload
