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

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# Two jobs may share that node, so each takes a port of its own.
port=${RENDEZVOUS_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
seed=${SLURM_ARRAY_TASK_ID:-1}
# A requeued job keeps these ids, and so resumes.
xpid=${XPID:-slurm-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}-seed$seed
# Some versions of srun do not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
# torchrun kills ranks that take longer than this to stop and save. Its own default is 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}

# torchrun takes status 75 for a crash, so each rank's shell turns it into this file. 138 and 140
# are a warning that came before Python had started.
export REQUEUE_FILE=$PWD/.$xpid.requeue
rm -f "$REQUEUE_FILE"
# shellcheck disable=SC2016
rank='trap : INT TERM USR1 USR2
python -m torchbeast.polybeast "$@"
status=$?
case $status in 75 | 138 | 140) touch "$REQUEUE_FILE" ;; *) exit $status ;; esac'

trap : USR1 USR2
status=0
srun torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${LEARNERS_PER_NODE:-gpu}" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:$port" --rdzv-id "$SLURM_JOB_ID" \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2 \
  --no-python bash -c "$rank" rank --xpid "$xpid" --seed "$seed" "$@" || status=$?

if rm "$REQUEUE_FILE" 2>/dev/null || [[ $status == 138 || $status == 140 ]]; then
  scontrol requeue "${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}"
  exit 75
fi
exit "$status"
