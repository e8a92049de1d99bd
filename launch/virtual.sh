#!/usr/bin/env bash
# Run a program on virtual ranks: one process, and one GPU or none. The default is `vcollect verify`.
#
#   launch/virtual.sh 8
#   launch/virtual.sh 8 kl_div p.pt q.pt
#   launch/virtual.sh 8 train.py --lr 3e-4
#   launch/virtual.sh 8 --prefix -m package.train
set -euo pipefail

if (($# < 1)) || [[ $1 == -* ]]; then
    echo "usage: $0 RANKS [ARGUMENT OF 'vcollect run' OR OF 'vcollect verify'...]" >&2
    exit 2
fi

# The arguments of verify start with one of its options (--device, --json, --ranks, --help) or operations.
case ${2:-} in
    --de* | --j* | --ra* | --h* | -h) ;;
    -* | *.py | */*)
        exec "${PYTHON:-python3}" -m vcollect run --nproc-per-node "$@"
        ;;
esac
exec "${PYTHON:-python3}" -m vcollect verify --ranks "$@"
