"""`vcollect watch` for a rank that torchrun has forked, which must return where it would exit with 0."""

import sys

from vcollect._cli import main

if __name__ == "__main__" and (code := main(["watch", *sys.argv[1:]])):
    sys.exit(code)
