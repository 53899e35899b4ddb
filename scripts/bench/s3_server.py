"""A folder as an S3 bucket on the loopback address, served by nginx.

It needs Debian's `nginx-light` and `libnginx-mod-http-echo`. nginx sends the objects, and passes
listings and uploads to the tests' server.
"""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Self
from unittest.mock import patch

from helpers import S3, WebServer

_CONFIG = """
load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
daemon off;
master_process off;
pid pid;
events {{ worker_connections 2048; }}
http {{
    log_format sent $body_bytes_sent;
    access_log sent sent;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    client_max_body_size 0;
    keepalive_requests 1000000;
    sendfile on;
    split_clients $request_id $fault {{ {faults} * ""; }}
    server {{
        listen 127.0.0.1:{port} backlog=1024 {tls};
        root buckets;
        {delay}
        location = /-delay {{ internal; echo_sleep {seconds}; echo; }}
        location = /-cut {{
            internal;
            chunked_transfer_encoding off;
            add_header Content-Length 1000000;
            echo_status 206;
            echo "the start of a reply";
        }}
        location ~ ^/[^/]+/?$ {{ proxy_pass {python}; }}
        location / {{
            if ($request_method = PUT) {{ proxy_pass {python}; }}
            if ($fault = busy) {{ return 429; }}
            if ($fault = error) {{ return 503; }}
            if ($fault = dropped) {{ return 444; }}
            if ($fault = cut) {{ rewrite ^ /-cut last; }}
        }}
    }}
}}
"""


class Traffic(NamedTuple):
    requests: int
    nbytes: int


class _Listings(S3):
    def etag(self, path: Path) -> str:
        """As nginx makes them."""
        return f'"{int(path.stat().st_mtime):x}-{path.stat().st_size:x}"'


class S3Server:
    """Serves `folder` at `url` inside a `with` block, to those who pass `options`.

        with S3Server(folder, delay=0.03) as server:
            dataset = jd.tfrecord(f"{server.url}/x-*", storage_options=server.options)
            ...
            print(server.traffic().nbytes)

    Args:
        delay: The seconds before each reply.
        fault_rate: The share of objects' replies that fail or are cut short.
        tls: Whether to encrypt, as real buckets do. No other server is trusted meanwhile.
    """

    def __init__(
        self, folder: Path, delay: float = 0.0, fault_rate: float = 0.0, tls: bool = False
    ) -> None:
        self._folder, self._delay, self._fault_rate, self._tls = folder, delay, fault_rate, tls
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.url = "s3://data"
        self.endpoint = f"http{'s' * tls}://127.0.0.1:{self._port}"
        self.options = {"endpoint_url": self.endpoint, "key": "dummy", "secret": "dummy"}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"))
            self._home = home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (home / "buckets").mkdir()
            (home / "buckets/data").symlink_to(Path(self._folder).resolve())
            python = stack.enter_context(WebServer(home / "buckets", handler=_Listings))
            kinds = ("busy", "error", "dropped", "cut") if self._fault_rate else ()
            config = _CONFIG.format(
                port=self._port,
                python=python.url,
                faults=" ".join(f"{25 * self._fault_rate:.2f}% {kind};" for kind in kinds),
                delay="auth_request /-delay;" if self._delay else "",
                seconds=self._delay,
                tls=self._certified() if self._tls else "",
            )
            (home / "config").write_text(config)
            self.start()
            stack.callback(self.stop)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _certified(self) -> str:
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=test "
            "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        )
        subprocess.run(request.split(), cwd=self._home, check=True, capture_output=True)
        os.environ["SSL_CERT_FILE"] = os.environ["AWS_CA_BUNDLE"] = str(self._home / "certificate")
        return "ssl; ssl_certificate certificate; ssl_certificate_key key; ssl_protocols TLSv1.3"

    def start(self) -> None:
        self._nginx = subprocess.Popen(["nginx", "-p", self._home, "-c", "config", "-e", "errors"])
        while self._nginx.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self._port)):
                return
            time.sleep(0.01)
        raise RuntimeError(f"nginx failed: {(self._home / 'errors').read_text()}")

    def stop(self) -> None:
        """Drops every connection, and refuses new ones until `start`."""
        self._nginx.kill()
        self._nginx.wait()

    def traffic(self) -> Traffic:
        """The replies that have ended since the last call."""
        with (self._home / "sent").open("r+") as log:
            sizes = list(map(int, log))
            log.truncate(0)
        return Traffic(len(sizes), sum(sizes))
