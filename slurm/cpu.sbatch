#!/bin/bash
# One CPU node: sbatch -c 64 slurm/cpu.sbatch --benchmark-save=NAME
#SBATCH --job-name=epochbench
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
set -e
. slurm/site.sh
exec bash slurm/bench.sh --device cpu "$@"
