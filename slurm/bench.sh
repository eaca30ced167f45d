# Runs the suite in a job: inside EPOCHBENCH_WRAPPER, if site.sh sets one.
set -e
if [ -z "${EPOCHBENCH_WRAPPER:-}" ]; then exec pytest bench "$@"; fi

# srun cannot be run in a container, so pytest starts on every node.
eval "wrapper=($EPOCHBENCH_WRAPPER)"
unset EPOCHBENCH_WRAPPER
exec srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
  --whole --cpu-bind=none --kill-on-bad-exit=0 "${wrapper[@]}" pytest bench "$@"
