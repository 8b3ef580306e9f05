"""Tells the user of a choice that the build made."""

import contextlib
import sys


def tell(notice: str) -> None:
    line = f"torch-tensor0: {notice}"
    print(line, file=sys.stderr, flush=True)
    # Installers hide the output of a build that succeeds, so it also goes to the terminal, if there is one.
    if not sys.stderr.isatty():
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            print(f"\n{line}", file=terminal)
