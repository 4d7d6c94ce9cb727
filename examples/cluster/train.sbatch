#!/bin/bash
# Eight hosts train, and a ninth waits as a spare. Not run on a real Slurm cluster.
#
#   sbatch examples/cluster/train.sbatch train.py --lr 3e-4
#
#SBATCH --job-name=closeranks
#SBATCH --nodes=9
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# Keep the allocation when one of its nodes fails.
#SBATCH --no-kill
# SIGTERM two minutes before the time limit, for a script that passes checkpoint_dir= to job.steps.
#SBATCH --signal=TERM@120

SPARE_HOSTS=1

# Each agent reads its node rank and the first host's name from Slurm. To survive the loss of that host too, add
#   --rdzv-backend etcd --rdzv-endpoint etcd1:2379,etcd2:2379,etcd3:2379
srun --no-kill --kill-on-bad-exit=0 --wait=0 \
    closeranks run \
    --nnodes $((SLURM_JOB_NUM_NODES - SPARE_HOSTS)) \
    --nproc-per-node gpu \
    --spares 1 \
    --rdzv-id "$SLURM_JOB_ID" \
    --run-dir "runs/$SLURM_JOB_ID" \
    "$@"
