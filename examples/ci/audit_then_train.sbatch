#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#
# Audits a few steps on every node, and trains only if the whole job passes:
#   sbatch audit_then_train.sbatch train.py --config big.yaml
# On nodes of four GPUs, in a container that has fp4audit:
#   IMAGE=nemo.sqsh MOUNTS=/data:/data sbatch --gpus-per-node=4 audit_then_train.sbatch train.py
# Submit it from a folder that all nodes share. Nothing that the audited steps write lasts, so
# the training starts from where it would have without them.
set -euo pipefail
: "${1:?give the training script and its arguments}"

srun=(srun --kill-on-bad-exit=1)
if [[ -n ${IMAGE:-} ]]; then
  # The tasks meet in this folder, so every container must see it.
  srun+=(--container-image="$IMAGE" --container-mounts="$PWD:$PWD${MOUNTS:+,$MOUNTS}" --container-workdir="$PWD")
fi
torchrun=(
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE"
  --rdzv-backend c10d --rdzv-endpoint "$(hostname):${MASTER_PORT:-29500}"
)

# The gate: srun ends with the exit code of the whole job's verdict.
"${srun[@]}" fp4audit check --save "fp4audit-runs/$SLURM_JOB_ID/" -o "fp4audit-runs/$SLURM_JOB_ID.html" -- \
  "${torchrun[@]}" --rdzv-id "$SLURM_JOB_ID-audit" "$@"

"${srun[@]}" "${torchrun[@]}" --rdzv-id "$SLURM_JOB_ID" "$@"
