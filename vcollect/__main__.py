"""`python -m vcollect`, the form that `torchrun -m` needs."""

import sys

from vcollect._cli import main

if __name__ == "__main__":
    sys.exit(main())
