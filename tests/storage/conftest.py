"""Each kind of bucket, as a real client and a server on the loopback address."""

import json
import os
from urllib.parse import parse_qs, quote, urlsplit

import fsspec
import pytest
from web_server import Handler, WebServer


def files_below(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path for path in paths}


class Pages(Handler):
    """Lists a folder as Apache does, with a slash after each folder and links that sort."""

    def serve(self, name):
        if not (path := self.server.folder / name).is_dir():
            return super().serve(name)
        links = [quote(each.name) + "/" * each.is_dir() for each in path.iterdir()]
        page = "".join(f'<a href="{link}">' for link in ["?C=N", "../", *links])
        return self.reply(200, page.encode(), {"Content-Type": "text/html"})


class GoogleStorage(Handler):
    """The part of the JSON API that gcsfs reads with. A listing has two objects a page."""

    def serve(self, name):
        query = {key: value for key, [value] in parse_qs(urlsplit(self.path).query).items()}
        objects = {
            key: {
                "kind": "storage#object",
                "name": key,
                "size": str(path.stat().st_size),
                "generation": str(path.stat().st_mtime_ns),
            }
            for key, path in files_below(self.server.folder).items()
        }
        key = name.partition("/o/")[2]
        if name.endswith("/o"):
            prefix = query.get("prefix", "")
            rests = [each.removeprefix(prefix) for each in objects if each.startswith(prefix)]
            listed = [objects[prefix + rest] for rest in rests if "/" not in rest]
            folders = {f"{prefix}{rest.split('/')[0]}/" for rest in rests if "/" in rest}
            start = int(query.get("pageToken", 0))
            answer = {"kind": "storage#objects", "items": listed[start : start + 2]}
            answer |= {} if start else {"prefixes": sorted(folders)}
            answer |= {"nextPageToken": str(start + 2)} if listed[start + 2 :] else {}
        elif (
            not (answer := objects.get(key))
            or query.get("generation", answer["generation"]) != answer["generation"]
        ):
            return self.reply(404)
        elif name.startswith("download/"):
            return self.send_file(self.server.folder / key)
        return self.reply(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})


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
