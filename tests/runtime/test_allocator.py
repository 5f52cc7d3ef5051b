import platform

import numpy as np
import psutil
import pytest

from dmapdist.runtime.allocator import Allocator


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc can be asked")
def test_freed_memory_goes_back_only_near_the_limit():
    tight, roomy, process = Allocator(1e7), Allocator(1e11), psutil.Process()
    # Too small for maps of their own, and with a survivor after each, so that the heap cannot shrink.
    pairs = [(np.ones(10_000), np.ones(200)) for _ in range(2500)]
    survivors = [pair[1] for pair in pairs]
    del pairs
    before = process.memory_info().rss
    roomy.trim_if_due()
    assert process.memory_info().rss > before - 2e7
    tight._due = 0  # earlier tests may have left room for all this
    tight.trim_if_due()
    assert process.memory_info().rss < before - 1e8 and survivors
