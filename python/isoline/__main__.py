"""The `isoline` command."""

import signal
import sys
from typing import NoReturn

from isoline import _native


def main(*first: str) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the program.
    sys.exit(_native.run_program([*first, *sys.argv[1:]]))


if __name__ == "__main__":
    main()
