#!/usr/bin/env bash
# Rehearses a campaign on one GPU, and queues it only if that passes:
#   rehearse_then_submit.sh 512 train.py --config big.yaml
# Set GPUS_PER_NODE=4 for GB200. IMAGE and MOUNTS are as in audit_then_train.sbatch.
set -euo pipefail
: "${2:?give the number of GPUs, then the training script and its arguments}"
gpus=$1 per_node=${GPUS_PER_NODE:-8}
shift

srun=(srun --ntasks=1 --gpus=1)
if [[ -n ${IMAGE:-} ]]; then
  srun+=(--container-image="$IMAGE" --container-mounts="$PWD:$PWD${MOUNTS:+,$MOUNTS}" --container-workdir="$PWD")
fi
"${srun[@]}" fp4audit check --rehearse "auto/$gpus" -o rehearsal.html "$@"

sbatch --nodes=$((gpus / per_node)) --gpus-per-node="$per_node" "$(dirname "$0")/audit_then_train.sbatch" "$@"
