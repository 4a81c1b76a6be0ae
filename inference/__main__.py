"""`python -m inference`, which is also how torchrun starts it."""

import sys

from inference.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
