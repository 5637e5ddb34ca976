#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#
# Audits a few steps on every node, and trains only if the whole job passes:
#   sbatch audit_then_train.sbatch train.py --config big.yaml
# Submit it from a folder that all nodes share. Nothing that the audited steps write lasts, so
# the training starts from where it would have without them.
set -euo pipefail
: "${1:?give the training script and its arguments}"

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
torchrun=(
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu
  --rdzv-backend c10d --rdzv-endpoint "$head_node:29500"
)

# A new folder each time: a requeued job must not pass on the audits of its last attempt.
mkdir -p fp4audit-runs
audits=$(mktemp -d "fp4audit-runs/$SLURM_JOB_ID-XXXX")

# One node alone is inconclusive at best, so its exit code must not stop the others or this script.
srun --kill-on-bad-exit=0 --wait=0 fp4audit check --save "$audits/" -- \
  "${torchrun[@]}" --rdzv-id "$SLURM_JOB_ID-audit" "$@" || true

# The gate. A node that saved nothing is missing evidence.
fp4audit report -o "$audits.html" "$audits"

srun "${torchrun[@]}" --rdzv-id "$SLURM_JOB_ID" "$@"
