#!/usr/bin/env bash
# One run on several Slurm nodes, with a learner on each GPU. The arguments are those of polybeast.
# From an environment that has torchbeast:
#   sbatch --nodes 2 scripts/train.sbatch --env ALE/Pong-v5 --num_actors 512 --batch_size 128
#SBATCH --job-name=torchbeast
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=64
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# Two jobs may share that node, so each takes a port of its own.
port=${RENDEZVOUS_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# Some versions of srun do not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
# torchrun kills ranks that take longer than this to stop and save. Its own default is 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}

# A requeued job keeps its id, and so resumes. An --xpid among the arguments wins.
exec srun torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${LEARNERS_PER_NODE:-gpu}" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:$port" --rdzv-id "$SLURM_JOB_ID" \
  --module torchbeast.polybeast --xpid "slurm-$SLURM_JOB_ID" "$@"
