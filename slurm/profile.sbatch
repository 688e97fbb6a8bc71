#!/usr/bin/env bash
# Traces a short run on one GPU and says where its time goes; with --nsys, by Nsight Systems.
#   sbatch slurm/profile.sbatch [--nsys] --config imagenet --data DIR ...
#SBATCH --job-name=resnet-jax-profile
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --mincpus=16
#SBATCH --mem-per-gpu=64G
#SBATCH --time=00:20:00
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

srun --ntasks=1 "${task_options[@]}" \
  "$python" -m resnet_jax profile --html "$SLURM_JOB_NAME-$SLURM_JOB_ID.html" "$@"
