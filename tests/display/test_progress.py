import io
import threading
import time
from pathlib import Path

import pytest
from launching import run_hosts

from jaxdata import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "delay", "requested", "draws"),
    [
        (Terminal, 0.001, False, True),
        (Terminal, 600, False, False),
        (io.StringIO, 0.001, False, False),
        (io.StringIO, 600, True, True),
    ],
)
def test_bars_show_on_long_work_in_a_terminal(monkeypatch, stream, delay, requested, draws):
    monkeypatch.setattr("sys.stderr", drawn := stream())
    monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
    threads = set(threading.enumerate())
    with progress.progress_bar("a\x1bb", 2, "B", requested=requested) as bar:
        time.sleep(0.11)
        bar.update()
        bar.update(2)
        assert set(threading.enumerate()) <= threads
    assert "a\\x1bb" in drawn.getvalue() if draws else not drawn.getvalue()


def test_a_requested_bar_does_not_flood_a_log(capsys):
    with progress.progress_bar("batches", 3, "batch", requested=True) as bar:
        for _ in range(3):
            time.sleep(0.11)
            bar.update()
    assert capsys.readouterr().err.count("batches") == 2


def test_one_host_draws_the_bar_and_each_shows_its_own_rows():
    run_hosts(Path(__file__).with_name("two_hosts.py"), 2)
