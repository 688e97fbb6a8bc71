#!/usr/bin/env bash
# Trains on several nodes until the run is done, with a task for each GPU unless you ask otherwise.
#   sbatch [--nodes=8] slurm/train_multinode.sbatch [--stage] --config imagenet --data DIR ...
#SBATCH --job-name=resnet-jax
#SBATCH --nodes=2
#SBATCH --gres=gpu:4
#SBATCH --mincpus=32
#SBATCH --mem-per-gpu=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append

# SLURM runs a copy of this file, so the checkout has to be looked for.
script=$(scontrol show job "${SLURM_JOB_ID:?submit this with sbatch}" | sed -n 's/^ *Command=//p')
for home in "${RESNET_JAX_HOME:-}" "${script%%/slurm/*.sbatch*}" "$SLURM_SUBMIT_DIR"; do
  [[ -f $home/slurm/job.sh ]] && break
done
# shellcheck source=slurm/job.sh
source "$home/slurm/job.sh" || { echo "Set RESNET_JAX_HOME to the checkout." >&2; exit 2; }
train_to_the_end "${SLURM_GPUS_ON_NODE:-1}" "$@"
