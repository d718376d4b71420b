"""`python -m` inside a process that goes on."""

import contextlib
import io
import runpy
import sys


def run(module, *arguments):
    """Returns what it printed."""
    sys.argv[1:] = arguments
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as ending:
            assert not ending.code, f"{ending.code}\n{output.getvalue()}"
    return output.getvalue()
