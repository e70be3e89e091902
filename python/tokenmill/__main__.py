"""The `tokenmill` program, which the wheel installs as a script."""

import sys

from ._native import run_program


def main() -> int:
    return run_program(["tokenmill", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
