"""The error that users see."""

from kodkod.terminal import as_text


class KodkodError(Exception):
    """A failure that the user can mend. The message names the cause and the fix, and is shown without a traceback."""

    def __str__(self) -> str:
        """The message, escaped: it may quote a download, and whoever catches the error may print it."""
        return as_text(super().__str__())


class OutOfMemory(KodkodError):
    """Memory ran out although the plan had room. Other programs may have taken it, and may give it back."""


def root_cause(error: BaseException) -> str:
    """The root cause in a line. Triton wraps errors in listings of the kernel's source."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [type(error).__name__]
    assembler = [line for line in lines if line.startswith("ptxas ")]
    return (assembler[0] if assembler else lines[0 if isinstance(error, RuntimeError) else -1]).rstrip(".")[:300]
