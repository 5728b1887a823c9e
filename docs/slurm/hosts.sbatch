#!/bin/bash
# One sweep over two hosts of four GPUs. Pre-empted or out of time, it saves; requeued, it resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue

srun .venv/bin/jaxrl-bias run minatar --seeds 256 --distributed
status=$?
if [ "$status" = 143 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
