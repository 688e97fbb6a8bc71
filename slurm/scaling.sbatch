#!/usr/bin/env bash
# Times the train step on 1, 2, 4... of the job's nodes. --batch-size is that of each GPU.
#   sbatch [--nodes=16] slurm/scaling.sbatch --config imagenet ...
#SBATCH --job-name=resnet-jax-scaling
#SBATCH --nodes=4
#SBATCH --gres=gpu:4
#SBATCH --mincpus=16
#SBATCH --mem-per-gpu=32G
#SBATCH --time=00:30:00
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append

# SLURM runs a copy of this file, so the checkout has to be looked for.
script=$(scontrol show job "${SLURM_JOB_ID:?submit this with sbatch}" | sed -n 's/^ *Command=//p')
for home in "${RESNET_JAX_HOME:-}" "${script%%/slurm/*.sbatch*}" "$SLURM_SUBMIT_DIR"; do
  [[ -f $home/slurm/job.sh ]] && break
done
# shellcheck source=slurm/job.sh
source "$home/slurm/job.sh" || { echo "Set RESNET_JAX_HOME to the checkout." >&2; exit 2; }
find_environment
plan_tasks "${SLURM_GPUS_ON_NODE:-1}"
use_every_gpu

results=$SLURM_SUBMIT_DIR/scaling-$SLURM_JOB_ID.jsonl
for ((nodes = 1; ; nodes = 2 * nodes > SLURM_JOB_NUM_NODES ? SLURM_JOB_NUM_NODES : 2 * nodes)); do
  srun --nodes="$nodes" --ntasks=$((nodes * tasks_per_node)) "${task_options[@]}" \
    "$python" "$home/scripts/scaling.py" --results "$results" "$@" || exit
  ((nodes < SLURM_JOB_NUM_NODES)) || break
done
say "The records are in $results"
