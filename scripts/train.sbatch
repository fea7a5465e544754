#!/usr/bin/env bash
# A run for each seed of a Slurm array, with a learner on each GPU. A run that is pre-empted or
# runs out of time saves, goes back in the queue and resumes. The arguments are those of polybeast.
# From an environment that has torchbeast, in a folder that all nodes see:
#   sbatch --array 1-5 --nodes 2 scripts/train.sbatch --env ALE/Pong-v5 --num_actors 512
#SBATCH --job-name=torchbeast
#SBATCH --array=1-3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=64
#SBATCH --requeue
#SBATCH --signal=USR1@300
#SBATCH --open-mode=append
set -euo pipefail

seed=${SLURM_ARRAY_TASK_ID:-1}
# A requeued job keeps these ids, and so resumes.
xpid=${XPID:-slurm-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}-seed$seed
exec torchbeast slurm ${LEARNERS_PER_NODE:+--num_learners "$LEARNERS_PER_NODE"} \
  polybeast --xpid "$xpid" --seed "$seed" "$@"
