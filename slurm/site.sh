# Your cluster's details. Every script in this folder reads this file, in the job, before pytest.
# Account, partition and GPU type go on the sbatch line.

# module load cuda python
# export NCCL_SOCKET_IFNAME=ib0

# To run in a container, give the command that wraps each task, or Pyxis's options for srun.
# export EPOCHBENCH_WRAPPER="apptainer exec --nv pytorch.sif"
# export EPOCHBENCH_WRAPPER="--container-image=./pytorch.sqsh --container-mounts=$PWD --container-workdir=$PWD"

if [ -f .venv/bin/activate ]; then . .venv/bin/activate; fi
