#!/bin/bash
# Ten jobs of 50 seeds each. Afterwards: jaxrl-bias merge parts/* --out results/minatar
#SBATCH --array=0-9
#SBATCH --gpus=1
#SBATCH --signal=TERM@300
#SBATCH --requeue

first=$((50 * SLURM_ARRAY_TASK_ID))
srun .venv/bin/jaxrl-bias run minatar --seeds "$first:$((first + 50))" \
  --out "parts/$SLURM_ARRAY_TASK_ID" --no-report
