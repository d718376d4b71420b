"""Progress bars for the commands."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

Progress = Callable[[int, int], None]
"""Takes (done, total)."""

Bars = Callable[[str], AbstractContextManager[Progress]]
"""Opens a labelled progress bar."""

_LOG_SECONDS = 10.0  # between updates, where they pile up in a file


def no_progress(done: int, total: int) -> None:
    pass


def no_bars(label: str) -> AbstractContextManager[Progress]:
    return nullcontext(no_progress)


@contextmanager
def progress_bar(label: str, *, terminal_only: bool = False, in_bytes: bool = False) -> Iterator[Progress]:
    """A bar that appears at the first report, so an early error is printed alone. Its rate counts from there."""
    from tqdm import tqdm

    bar = None
    with ExitStack() as stack:

        def report(done: int, total: int) -> None:
            nonlocal bar
            if bar is None:
                bar = tqdm(
                    desc=label,
                    total=total,
                    initial=done,
                    bar_format=None if in_bytes else "{l_bar}{bar}| {elapsed}<{remaining}",
                    unit="B",
                    unit_scale=True,
                    disable=None if terminal_only else False,
                    mininterval=0.1 if sys.stderr.isatty() else _LOG_SECONDS,
                    miniters=0,
                    smoothing=0,  # work comes in bursts, so only the mean rate says what is left
                )
                stack.enter_context(bar)
            bar.total = total
            bar.update(done - bar.n)

        yield report
