#!/usr/bin/env bash
# Run a program on every node of a Slurm job. The default program is `-m vcollect verify`.
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=32 launch/slurm.sh gpu
#
# "gpu" is one rank per GPU. A node has one Slurm task, torchrun, so --cpus-per-task is for all of its ranks.
# sbatch runs a copy of this file from its spool, so it cannot call the scripts beside it.
#SBATCH --job-name=vcollect
#SBATCH --ntasks-per-node=1
set -euo pipefail

if (($# < 1)) || [[ $1 == -* || -z ${SLURM_JOB_ID:-} ]]; then
    echo "usage: sbatch --cpus-per-task=CPUS_PER_NODE [OPTION...] $0 RANKS_PER_NODE [PROGRAM [ARGUMENT...]]" >&2
    exit 2
fi
ranks=$1
shift
(($#)) || set -- -m vcollect verify

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}  # jobs that share a node need different ports

rank_count=$ranks
[[ $ranks != gpu && $ranks != auto ]] || rank_count=${SLURM_GPUS_ON_NODE:-}
cpus=${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_ON_NODE:-}}
if [[ $rank_count =~ ^[0-9]+$ && -n $cpus ]] && ((cpus < rank_count)); then
    echo "warning: a node's $rank_count ranks share $cpus CPU(s), which slows them all." \
        "Give sbatch --cpus-per-task=$rank_count or more" >&2
fi

# Not every version of srun inherits --cpus-per-task from sbatch, so it is repeated here.
# The single quotes leave SLURM_NODEID for each node's shell to expand.
exec srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1 \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c 'exec "$0" -m torch.distributed.run --node-rank="$SLURM_NODEID" "$@"' "${PYTHON:-python3}" \
    --nproc-per-node="$ranks" --nnodes="$SLURM_JOB_NUM_NODES" \
    --master-addr="${hosts%%$'\n'*}" --master-port="$port" "$@"
