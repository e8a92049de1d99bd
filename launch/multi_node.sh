#!/usr/bin/env bash
# Run a program on real ranks of several machines. The default program is `-m vcollect verify`.
# Start it once on each node, with that node's index. HOST is node 0, and PORT a free port there.
#
#   launch/multi_node.sh node0:29500 2 0 gpu      # on node0; "gpu" is one rank per GPU
#   launch/multi_node.sh node0:29500 2 1 gpu      # on node1
set -euo pipefail

if (($# < 4)) || [[ ! $1 =~ .:[0-9]+$ ]]; then
    echo "usage: $0 HOST:PORT NODES NODE_INDEX RANKS_PER_NODE [PROGRAM [ARGUMENT...]]" >&2
    exit 2
fi
address=$1 nodes=$2 node_index=$3 ranks=$4
shift 4
(($#)) || set -- -m vcollect verify

exec "${PYTHON:-python3}" -m torch.distributed.run --nproc-per-node="$ranks" \
    --nnodes="$nodes" --node-rank="$node_index" --master-addr="${address%:*}" --master-port="${address##*:}" "$@"
