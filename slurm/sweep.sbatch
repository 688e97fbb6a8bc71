#!/usr/bin/env bash
# Spreads a sweep over a job array. Each job trains its share through any number of time limits,
# and the last to end leaves the merged results.csv.
#   sbatch [--array=1-8] slurm/sweep.sbatch --config mlp --seeds 4096 ...
#SBATCH --job-name=resnet-jax-sweep
#SBATCH --array=1-4
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --mincpus=16
#SBATCH --mem-per-gpu=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --output=%x-%A_%a.log
#SBATCH --open-mode=append

# SLURM runs a copy of this file, so the checkout has to be looked for.
script=$(scontrol show job "${SLURM_JOB_ID:?submit this with sbatch}" | sed -n 's/^ *Command=//p')
for home in "${RESNET_JAX_HOME:-}" "${script%%/slurm/*.sbatch*}" "$SLURM_SUBMIT_DIR"; do
  [[ -f $home/slurm/job.sh ]] && break
done
# shellcheck source=slurm/job.sh
source "$home/slurm/job.sh" || { echo "Set RESNET_JAX_HOME to the checkout." >&2; exit 2; }
sweep_to_the_end "$@"
