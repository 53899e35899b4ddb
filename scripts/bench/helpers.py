"""What the benchmarks borrow from the tests."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from crews import loopback_ray
from web_server import S3, WebServer

__all__ = ["S3", "WebServer", "loopback_ray"]
