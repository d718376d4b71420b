"""`python -m kodkod`."""

import sys

from kodkod.cli import main

if __name__ == "__main__":
    sys.exit(main())
