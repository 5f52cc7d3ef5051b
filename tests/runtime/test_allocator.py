import platform
import subprocess
import sys

import numpy as np
import psutil
import pytest

from dmapdist.runtime.allocator import Allocator


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc can be asked")
def test_freed_memory_goes_back_only_near_the_limit():
    """In a new process, whose heap has no holes that earlier tests left."""
    subprocess.run([sys.executable, __file__], check=True)


def free_and_trim():
    tight, roomy, process = Allocator(1e7), Allocator(1e11), psutil.Process()
    # Too small for maps of their own, and with a survivor after each, so that the heap cannot shrink.
    pairs = [(np.ones(10_000), np.ones(200)) for _ in range(2500)]
    survivors = [pair[1] for pair in pairs]
    del pairs
    before = process.memory_info().rss
    roomy.trim_if_due()
    assert process.memory_info().rss > before - 2e7
    tight.trim_if_due()
    assert process.memory_info().rss < before - 1e8 and survivors


if __name__ == "__main__":
    free_and_trim()
