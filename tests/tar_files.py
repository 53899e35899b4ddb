"""Writes tar archives, and mends the checksums of damaged ones."""

import io
import tarfile


def tar(members, form=tarfile.PAX_FORMAT):
    """An archive of (name, content) pairs. Content `None` makes a folder."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=form) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size, info.type = (0, tarfile.DIRTYPE) if content is None else (len(content), b"0")
            archive.addfile(info, io.BytesIO(content or b""))
    return stream.getvalue()


def headers_of(content):
    return [at for at in range(0, len(content), 512) if content.startswith(b"ustar", at + 257)]


def with_right_checksums(content, headers):
    data = bytearray(content)
    for at in headers:
        if at + 512 <= len(data):
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 156] = b"%06o\0 " % sum(data[at : at + 512])
    return bytes(data)
