"""`python -m jaxdata`."""

import sys

from jaxdata.cli import main

if __name__ == "__main__":
    sys.exit(main())
