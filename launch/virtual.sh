#!/usr/bin/env bash
# Run `vcollect verify` on virtual ranks: one process, and one GPU or none.
#
#   launch/virtual.sh 8
#   launch/virtual.sh 8 kl_div p.pt q.pt
set -euo pipefail

if (($# < 1)) || [[ $1 == -* ]]; then
    echo "usage: $0 RANKS [ARGUMENT OF 'vcollect verify'...]" >&2
    exit 2
fi

exec "${PYTHON:-python3}" -m vcollect verify --ranks "$@"
