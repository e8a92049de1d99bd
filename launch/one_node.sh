#!/usr/bin/env bash
# Run a program on real ranks of this machine. The default program is `-m vcollect verify`.
#
#   launch/one_node.sh 4
#   launch/one_node.sh gpu train.py --lr 3e-4      # "gpu" is one rank per GPU
set -euo pipefail

if (($# < 1)) || [[ $1 == -* ]]; then
    echo "usage: $0 RANKS [PROGRAM [ARGUMENT...]]" >&2
    exit 2
fi
ranks=$1
shift
(($#)) || set -- -m vcollect verify

# Port 0 takes any free port, so several jobs can share the machine.
exec "${PYTHON:-python3}" -m torch.distributed.run --nproc-per-node="$ranks" \
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 "$@"
