"""The log shows a repeated stage as one line, in its place among the others."""

import logging
import re

import pytest

from dmapdist.progress import log, repeats_as_one, stage


def job():
    with repeats_as_one():
        for turn in range(40):
            with stage("solve") as progress:
                progress.advance(1, f"turn {turn}")
        log.warning("a remark")
        for name in ["solve", "check"] * 20:
            with stage(name):
                pass
        raise OSError


def logged(caplog, level):
    with caplog.at_level(level, "dmapdist"), pytest.raises(OSError):
        job()
    return [re.sub(r" in [\d.]+ s", "", line) for line in caplog.messages if "done" in line or "remark" in line]


def test_repeats_are_one_line_even_after_a_failure(caplog):
    assert logged(caplog, logging.INFO) == [
        "solve: done 40 times (turn 39)",
        "a remark",
        "solve: done",
        "check: done 20 times",
        "solve: done 19 times",
    ]


def test_debugging_shows_every_turn(caplog):
    assert len(logged(caplog, logging.DEBUG)) == 81
