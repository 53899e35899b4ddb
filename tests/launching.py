"""Runs a program as several processes that `jax.distributed` joins on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent


def run_hosts(script, count, *arguments):
    """Runs `script ADDRESS COUNT INDEX ARGUMENTS...` `count` times, and fails if any does."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": f"{TESTS}:{TESTS.parent}"}
    commands = [[sys.executable, script, address, count, i, *arguments] for i in range(count)]
    hosts = [subprocess.Popen(list(map(str, command)), env=environment) for command in commands]
    try:
        assert [host.wait(timeout=300) for host in hosts] == [0] * count
    finally:
        for host in hosts:
            host.kill()
            host.wait()
