#!/usr/bin/env bash
# Runs the benchmark suite on one node's GPUs. Submitted again, it continues where it stopped.
#   sbatch [--gres=gpu:a100:4] slurm/benchmark.sbatch [--models resnet50] [--against torch] ...
# PyTorch compiles for minutes in each case. For it in all four precisions, add --time=08:00:00.
#SBATCH --job-name=resnet-jax-benchmark
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --mincpus=8
#SBATCH --mem-per-gpu=32G
#SBATCH --time=04:00:00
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

# A folder for each request, such as suite-a100-4. An --out among the arguments wins.
gpus=$(job_field tres-per-node)
gpus=${gpus#*gpu[:=]}
srun --ntasks=1 "${task_options[@]}" \
  "$python" -m resnet_jax bench suite --out "suite-${gpus//[^[:alnum:]._]/-}" "$@"
