"""Handlers for `WebServer` that answer as other services do."""

import gzip
import json
from urllib.parse import quote
from xml.sax.saxutils import escape

from web_server import Handler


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
    """What gcsfs and obstore read with. A listing has two objects a page.

    Files in the folder "encoded" are gzipped, and are inflated for those who do not accept that.
    """

    def headers_of(self, path):
        encoded = {"Content-Encoding": "gzip"} if path.parent.name == "encoded" else {}
        return super().headers_of(path) | encoded

    def send_file(self, path):
        if path.parent.name != "encoded" or "gzip" in self.headers.get("Accept-Encoding", ""):
            return super().send_file(path)
        headers = {"x-goog-stored-content-encoding": "gzip"}
        return self.reply(200, gzip.decompress(path.read_bytes()), headers)

    def serve(self, name):
        query = self.query
        objects = {
            key: {
                "kind": "storage#object",
                "name": key,
                "size": str(path.stat().st_size),
                "generation": str(path.stat().st_mtime_ns),
                "contentEncoding": "gzip" if path.parent.name == "encoded" else None,
            }
            for key, path in files_below(self.server.folder).items()
        }
        key = name.partition("/o/")[2] or name.removeprefix("data/")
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
        elif name.startswith(("download/", "data/")):
            return self.send_file(self.server.folder / key)
        return self.reply(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})


class Azure(Handler):
    """The container "data" of the account "me"."""

    def headers_of(self, path):
        return super().headers_of(path) | {"x-ms-blob-type": "BlockBlob"}

    def serve(self, name):
        if self.query.get("comp") != "list":
            if "x-ms-range" in self.headers:
                self.headers["Range"] = self.headers["x-ms-range"]
            path = self.server.folder / name.removeprefix("me/data/")
            return self.send_file(path) if path.is_file() else self.reply(404)
        blobs = "".join(
            f"<Blob><Name>{escape(key)}</Name><Properties><Etag>{self.etag(path)[1:-1]}</Etag>"
            "<BlobType>BlockBlob</BlobType>"
            f"<Content-Length>{path.stat().st_size}</Content-Length></Properties></Blob>"
            for key, path in files_below(self.server.folder).items()
            if key.startswith(self.query.get("prefix", ""))
        )
        page = (
            f'<EnumerationResults ContainerName="data"><Blobs>{blobs}</Blobs></EnumerationResults>'
        )
        return self.reply(200, page.encode(), {"Content-Type": "application/xml"})


class Hub(Handler):
    """The private dataset "me/data". Each of the server's folders is a commit, and main the last.

    Large files are at `server.cdn`, signed with `server.signature`. A listing has two files a page.
    """

    def serve(self, name):
        server = self.server
        if self.headers["Authorization"] != "Bearer SESAME":
            return self.reply(401)
        what, _, rest = name.partition("datasets/me/data/")[2].partition("/")
        if what == "revision" and rest in ("main", "refs/convert/parquet"):
            return self.send_json({"sha": max(each.name for each in server.folder.iterdir())})
        if not (what and (path := server.folder / rest).exists()):
            return self.reply(404)
        if what == "revision":
            return self.send_json({"sha": rest})
        if what == "resolve" and path.stat().st_size < 1000:
            return self.send_file(path)
        if what == "resolve":
            location = f"{server.cdn}/{quote(rest)}?a=%2F%3D&Signature={server.signature}"
            return self.reply(302, headers={"Location": location})
        entries = [
            {
                "type": "directory" if each.is_dir() else "file",
                "path": "/".join(each.relative_to(server.folder).parts[1:]),
                "size": each.stat().st_size,
                "oid": self.etag(each),
            }
            for each in sorted(path.iterdir())
        ]
        start = int(self.query.get("cursor", 0))
        link = {"Link": f'<{server.url}/{quote(name)}?cursor={start + 2}>; rel="next"'}
        return self.send_json(entries[start : start + 2], link if entries[start + 2 :] else {})

    def send_json(self, answer, headers=None):
        headers = {"Content-Type": "application/json", **(headers or {})}
        return self.reply(200, json.dumps(answer).encode(), headers)
