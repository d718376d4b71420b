"""Progress bars for the commands."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm


@contextmanager
def progress_bar(label: str, *, terminal_only: bool = False) -> Iterator[Callable[[int, int], None]]:
    """A callback of (done, total). The bar appears at its first call, so an early error is printed alone."""
    bar = None
    with ExitStack() as stack:

        def report(done: int, total: int) -> None:
            nonlocal bar
            if bar is None:
                layout = "{l_bar}{bar}| {elapsed}<{remaining}"
                disable = None if terminal_only else False
                bar = stack.enter_context(tqdm(desc=label, total=total, bar_format=layout, disable=disable))
            bar.total = total
            bar.update(done - bar.n)

        yield report
