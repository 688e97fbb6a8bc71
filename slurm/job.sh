# shellcheck shell=bash
# What the batch scripts share. They set `home` to the checkout and then read this file.

: "${home:?}"
readonly INTERRUPTED=75
# One job of an array has the array's own number, under which SLURM would act on them all.
this_job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
this_job=${this_job:-$SLURM_JOB_ID}
subcommand=(train)

say() { echo "[$(date '+%F %T') job $SLURM_JOB_ID] $*" >&2; }

# One field of this job, as squeue's long format names it.
job_field() { squeue --noheader --jobs="$this_job" --Format="$1:4096" | sed 's/ *$//'; }

# Sets `python`. A job never installs anything: compute nodes often have no network.
find_environment() {
  # shellcheck source=slurm/site.sh
  source "${RESNET_JAX_SITE:-$home/slurm/site.sh}" || exit 2
  export HF_HUB_OFFLINE=1 # weights from the hub come from its cache; prepare_job may undo this
  prepare_job
  local candidates=("$home/.venv" "${VIRTUAL_ENV:-}" "${CONDA_PREFIX:-}") venv
  [[ ${RESNET_JAX_VENV:-} ]] && candidates=("$RESNET_JAX_VENV")
  for venv in "${candidates[@]}"; do
    python=$venv/bin/python
    [[ $venv && -x $python && -x $venv/bin/resnet-jax ]] && return
  done
  say "There is no environment in ${candidates[0]}. On the login node, run:"
  printf '  make -C %q install VENV=%q\n' "$home" "${candidates[0]}" >&2
  exit 2
}

# plan_tasks DEFAULT_TASKS_PER_NODE. Sets `tasks_per_node`, and `task_options` for srun.
plan_tasks() {
  tasks_per_node=${SLURM_NTASKS_PER_NODE:-$1}
  # Not SLURM_NTASKS alone, which may be that of the interactive job that submitted this one.
  if [[ ${SLURM_NTASKS:-} && $SLURM_NTASKS == "$(job_field NumTasks)" ]]; then
    tasks_per_node=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))
    if ((SLURM_NTASKS % SLURM_JOB_NUM_NODES)); then
      say "$SLURM_NTASKS tasks do not divide over $SLURM_JOB_NUM_NODES nodes. Use --ntasks-per-node."
      exit 2
    fi
  else
    unset SLURM_NTASKS SLURM_NPROCS
  fi
  # The trainer ends its own peers. SLURM would kill the leader, which is the last to go.
  task_options=(--ntasks-per-node="$tasks_per_node" --kill-on-bad-exit=0 --wait=0 --export=ALL)
  share_cores
  # srun would bind each task to a GPU of its own, which hides the others from NCCL.
  gpus_per_task=${SLURM_GPUS_PER_TASK:-}
  unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND
}

# The scripts ask with --mincpus, since SLURM refuses --cpus-per-gpu beside --cpus-per-task and
# either may be on the command line. That floor does not grow with the GPUs, and SLURM may drop it
# for a job that counts its tasks.
share_cores() {
  local gpus=${SLURM_GPUS_ON_NODE:-1} on_node each wanted
  on_node=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | sed 's/(.*//' | sort -n | head -n 1)
  cpus_per_gpu=${SLURM_CPUS_PER_GPU:-} cpus_per_task=${SLURM_CPUS_PER_TASK:-}
  unset SLURM_CPUS_PER_GPU SLURM_CPUS_PER_TASK # srun would set them against --cpus-per-task
  each=$((on_node / tasks_per_node))
  wanted=${cpus_per_task:-$((${cpus_per_gpu:-0} * gpus / tasks_per_node))}
  if ((wanted > each)); then
    say "Each task gets $each cores. For $wanted, add --ntasks-per-node=$tasks_per_node."
  elif ((wanted)); then
    each=$wanted
  elif ((on_node < 8 * gpus)) && [[ ${reads_data:-} ]]; then
    say "Too few cores to keep the GPUs fed: $on_node for $gpus. Submit with --cpus-per-gpu=16."
  fi
  task_options+=(--cpus-per-task=$((each > 0 ? each : 1)))
}

# A whole-node job holds all of its nodes' GPUs, but a step gets only as many as were asked for.
use_every_gpu() {
  local gpus=${SLURM_GPUS_ON_NODE:-}
  if [[ $gpus_per_task ]]; then
    task_options+=(--gpus-per-node=$((${gpus_per_task##*:} * tasks_per_node)))
  elif [[ $gpus && ! $(job_field tres-per-node) =~ gpu[^,]*[:=]$gpus(,|$) ]]; then
    task_options+=(--gpus-per-node="$gpus")
  fi
}

on_each_node() {
  srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task=1 "$@"
}

# Copies the packed set of --data to each node's own disk, and points `arguments` at the copy.
stage_data() {
  local data='' index
  for index in "${!arguments[@]}"; do
    [[ ${arguments[index]} == --data ]] && data=${arguments[index + 1]:-}
    [[ ${arguments[index]} == --data=* ]] && data=${arguments[index]#--data=}
  done
  if [[ ! -f $data/resnet-jax-packed.json ]]; then
    say "--stage needs --data to be a packed set. Make one with: resnet-jax data pack DIR OUT"
    exit 2
  fi
  staged=${RESNET_JAX_LOCAL_DISK:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}}/resnet-jax-$SLURM_JOB_ID
  say "Copying $data to $staged on each node."
  # shellcheck disable=SC2016 # expanded on the nodes
  on_each_node sh -c 'mkdir -p -- "$2" && cp -fL -- "$1"/*.array_record "$1"/*.json "$2"' \
    copy "$data" "$staged" &
  if wait_for $!; then
    arguments+=(--data "$staged")
  else
    say "The copy did not finish, so the data is read where it is."
  fi
}

remove_staged_data() {
  # A job that has been cancelled can start no more steps, and reaches only this node.
  [[ ${staged:-} ]] && { on_each_node rm -rf -- "$staged" 2>/dev/null || rm -rf -- "$staged"; }
  staged=''
}

# Waits for srun and returns its status. A warning is passed on until the tasks end, since one
# that comes before they have started reaches nobody.
wait_for() {
  while kill -0 "$1" 2>/dev/null; do
    [[ $warned ]] && scancel --quiet --signal=USR1 "$this_job" 2>/dev/null
    sleep 1
  done
  wait "$1"
}

# The trainer removes the file whenever it saves, so it counts the starts in a row that did not.
count_start() {
  export RESNET_JAX_PROGRESS_FILE=$SLURM_SUBMIT_DIR/.resnet-jax-$RESNET_JAX_FIRST_JOB.starts
  give_up_if_stuck
  echo "$SLURM_JOB_ID" >>"$RESNET_JAX_PROGRESS_FILE" || exit 2
}

give_up_if_stuck() {
  local limit=${RESNET_JAX_MAX_RESTARTS:-3}
  [[ -f $RESNET_JAX_PROGRESS_FILE ]] && (($(wc -l <"$RESNET_JAX_PROGRESS_FILE") >= limit)) || return 0
  say "Giving up: $limit starts in a row saved nothing. Ask for more time with --time."
  rm -f -- "$RESNET_JAX_PROGRESS_FILE"
  exit 1
}

# submit_successor ARGUMENT...: a job like this one, from SLURM's copy of its script,
# which starts when this one has ended.
submit_successor() {
  local options=() pair value
  for pair in partition:Partition account:Account qos:QOS time:TimeLimit nodes:NumNodes \
    mincpus:MinCpus job-name:Name constraint:Feature reservation:Reservation gres:tres-per-node; do
    value=$(job_field "${pair#*:}")
    [[ $pair == gres:* ]] && value=${value//gres[:\/]/} && value=${value/#N\/A/none}
    [[ $value && $value != '(null)' && $value != N/A ]] && options+=("--${pair%:*}=$value")
  done
  for pair in ntasks:SLURM_NTASKS ntasks-per-node:SLURM_NTASKS_PER_NODE cpus-per-gpu:cpus_per_gpu \
    cpus-per-task:cpus_per_task gpus-per-task:gpus_per_task gpus:SLURM_GPUS \
    mem-per-gpu:SLURM_MEM_PER_GPU mem:SLURM_MEM_PER_NODE; do
    value=${pair#*:}
    [[ ${!value:-} ]] && options+=("--${pair%:*}=${!value}")
  done
  value=$(scontrol show job "$this_job" | sed -n 's/^ *StdOut=//p')
  options+=(--chdir="$PWD" --output="${value//%/%%}" --dependency="afterany:$this_job" --no-requeue)
  [[ $(job_field OverSubscribe) == NO ]] && options+=(--exclusive)
  [[ ${RESNET_JAX_PART:-} ]] && options+=(--array="$SLURM_ARRAY_TASK_ID")
  (
    cd "$SLURM_SUBMIT_DIR" || exit # the count of starts is kept there
    for value in "${!SLURM_@}"; do [[ $value == SLURM_CONF* ]] || unset "$value"; done
    RESNET_JAX_HOME=$home RESNET_JAX_EARLIER_STARTS=$((RESNET_JAX_RESTARTS + 1)) \
      sbatch "${options[@]}" "$0" "$@"
  )
}

# train_to_the_end DEFAULT_TASKS_PER_NODE ARGUMENT...
train_to_the_end() {
  local default_tasks=$1 arguments=() argument stage='' status=$INTERRUPTED reads_data=yes
  shift
  warned=''
  trap 'warned=yes' USR1 TERM
  for argument; do
    if [[ $argument == --stage ]]; then stage=yes; else arguments+=("$argument"); fi
  done
  find_environment
  plan_tasks "$default_tasks"
  use_every_gpu
  export RESNET_JAX_FIRST_JOB=${RESNET_JAX_FIRST_JOB:-$SLURM_JOB_ID}
  export RESNET_JAX_RESTARTS=$((${RESNET_JAX_EARLIER_STARTS:-0} + ${SLURM_RESTART_COUNT:-0}))
  say "Start $((RESNET_JAX_RESTARTS + 1)), on $SLURM_JOB_NODELIST."
  [[ $stage ]] && stage_data
  count_start

  if [[ ! $warned ]]; then
    # Until Python has its handler, the tasks ignore the warning, which would otherwise kill them.
    srun --ntasks=$((SLURM_JOB_NUM_NODES * tasks_per_node)) "${task_options[@]}" \
      bash -c 'trap "" USR1; exec "$@"' task "$python" -m resnet_jax "${subcommand[@]}" "${arguments[@]}" &
    wait_for $!
    status=$?
  fi
  remove_staged_data

  if ((status != INTERRUPTED)); then
    say "The trainer ended with status $status."
    rm -f -- "$RESNET_JAX_PROGRESS_FILE"
    exit "$status"
  fi
  # Cancelled or preempted: whether it runs again is the user's or SLURM's decision.
  if [[ $(job_field State) == COMPLETING || $(job_field State) == CANCELLED ]]; then
    rm -f -- "$RESNET_JAX_PROGRESS_FILE"
    exit "$status"
  fi
  give_up_if_stuck
  say "Interrupted with nothing lost. Queueing again."
  scontrol requeue "$this_job" 2>/dev/null || submit_successor "$@" || exit 1
  exit "$status"
}

# sweep_to_the_end ARGUMENT...: this job's share of a sweep. A successor inherits the share.
sweep_to_the_end() {
  if [[ ! ${RESNET_JAX_PART:-} ]]; then
    if ((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1 != SLURM_ARRAY_TASK_COUNT)); then
      say "--array must be a plain range, such as 1-8. Submit it whole: finished parts end at once."
      exit 2
    fi
    export RESNET_JAX_PART=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN + 1))/$SLURM_ARRAY_TASK_COUNT
  fi
  subcommand=(sweep --part "$RESNET_JAX_PART")
  train_to_the_end 1 "$@"
}
