"""Prints the dependencies in a pyproject.toml, with those of the named extras: requirements.py FILE [EXTRA...]."""

import sys
import tomllib
from pathlib import Path


def main(file: str, *extras: str) -> None:
    project = tomllib.loads(Path(file).read_text(encoding="utf-8"))["project"]
    optional = project["optional-dependencies"]
    if unknown := [name for name in extras if name not in optional]:
        sys.exit(f"There is no extra '{unknown[0]}'. Set EXTRAS to any of these, with spaces: {' '.join(optional)}")
    print(*project["dependencies"], *(line for name in extras for line in optional[name]), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
