# shellcheck shell=bash
# What differs from one cluster to the next. Every job reads this file. For the SBATCH_ lines to
# count, also read it before you submit: source slurm/site.sh

# export SBATCH_ACCOUNT=my-project
# export SBATCH_PARTITION=gpu
# A kind of card, for scripts that ask for any. SBATCH_GRES would also replace their count of GPUs.
# export SBATCH_CONSTRAINT=a100

# The environment that `make install` made, if it is not .venv in the checkout.
# export RESNET_JAX_VENV=$SCRATCH/resnet-jax-venv

# export RESNET_JAX_RUNS=$SCRATCH/runs
# export RESNET_JAX_CACHE=$SCRATCH/cache

# Runs at the start of each job.
prepare_job() {
  # module load python/3.12    # no CUDA module: JAX brings its own libraries
  # export RESNET_JAX_LOCAL_DISK=/local/$USER    # for --stage; the default is $SLURM_TMPDIR or $TMPDIR
  # export NCCL_SOCKET_IFNAME=ib0
  :
}
