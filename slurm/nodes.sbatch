#!/bin/bash
# Several nodes: sbatch -N 2 --gres=gpu:2 slurm/nodes.sbatch --benchmark-save=NAME
# Without --gres, it runs on the CPUs of the nodes.
#SBATCH --job-name=epochbench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=02:00:00
set -e
. slurm/site.sh
exec bash slurm/bench.sh "$@"
