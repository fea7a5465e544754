#!/usr/bin/env bash
# One run with learners on GPU nodes, and an env server on each core of some CPU nodes. If it is
# pre-empted or runs out of time, it saves, goes back in the queue and resumes.
# The arguments are those of polybeast. Copy this file, and put in your partitions and sizes.
# From an environment that has torchbeast, in a folder that all nodes see:
#   sbatch scripts/fleet.sbatch --env ALE/Pong-v5 --num_actors 1024
#SBATCH --job-name=torchbeast
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --nodes=1 --ntasks-per-node=1 --cpus-per-task=16 --gpus-per-node=4 --signal=USR1@300
#SBATCH hetjob
#SBATCH --nodes=4 --ntasks-per-node=1 --cpus-per-task=32 --requeue
set -euo pipefail

# A requeued job keeps its id, and so resumes.
exec torchbeast slurm polybeast --xpid "${XPID:-slurm-$SLURM_JOB_ID}" "$@"
