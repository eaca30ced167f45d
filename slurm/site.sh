# Your cluster's details. Every script in this folder reads this file, in the job, before pytest.
# Account, partition and GPU type go on the sbatch line.

# module load cuda python
# export NCCL_SOCKET_IFNAME=ib0

if [ -f .venv/bin/activate ]; then . .venv/bin/activate; fi
