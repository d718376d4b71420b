"""Each runs in a process of its own, since it changes the whole process."""

import os
import platform
import subprocess
import sys

import pytest

# Eight threads are alive at once, and glibc then lists its heaps.
HEAPS = """
import ctypes, threading
from kodkod.server.serve import share_one_heap
share_one_heap()
together = threading.Barrier(8)
threads = [threading.Thread(target=lambda: (bytearray(5000), together.wait())) for _ in range(8)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
ctypes.CDLL(None).malloc_stats()
"""


def run(source, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"} | variables
    return subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True, check=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such heaps")
@pytest.mark.parametrize(("variables", "heaps"), [({}, 1), ({"MALLOC_ARENA_MAX": "3"}, 3)])
def test_threads_share_one_heap_unless_the_user_says_otherwise(variables, heaps):
    assert run(HEAPS, **variables).stderr.count("Arena ") == heaps


def test_the_limit_on_open_files_is_raised_as_far_as_it_may_be():
    source = (
        "from kodkod.server.serve import allow_many_connections, resource as r\n"
        "r.setrlimit(r.RLIMIT_NOFILE, (256, 1000)), allow_many_connections(), print(*r.getrlimit(r.RLIMIT_NOFILE))"
    )
    assert run(source).stdout.split() == ["1000", "1000"]
