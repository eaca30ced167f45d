#!/bin/bash
# One GPU: sbatch slurm/gpu.sbatch --benchmark-save=NAME
#SBATCH --job-name=epochbench
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
set -e
. slurm/site.sh
exec bash slurm/bench.sh "$@"
