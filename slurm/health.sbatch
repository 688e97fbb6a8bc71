#!/usr/bin/env bash
# Measures and burns in every GPU of the job's nodes, and fails if one of them does.
#   sbatch [--nodelist=gpu[01-04] --nodes=4 --gres=gpu:h100:8] slurm/health.sbatch [--burn 600] ...
#SBATCH --job-name=resnet-jax-health
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --mincpus=4
#SBATCH --mem-per-gpu=16G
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
plan_tasks 1
use_every_gpu

name=$SLURM_JOB_NAME-$SLURM_JOB_ID
srun --ntasks=$((SLURM_JOB_NUM_NODES * tasks_per_node)) "${task_options[@]}" \
  "$python" -m resnet_jax hardware --burn 60 --out "$name.json" --html "$name.html" "$@"
