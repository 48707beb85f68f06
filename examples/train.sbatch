#!/bin/bash
# Trains under Slurm until the job is done, whatever preempts or breaks it. Each attempt resumes on as many nodes
# as it is given, so leave --devices out.
#
#   sbatch --nodes=2-4 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=4 --time=04:00:00 \
#     examples/train.sbatch model.onnx --data train.npz --steps 100000 --save tuned.onnx
#
#SBATCH --requeue --open-mode=append --signal=USR1@300

checkpoints=${CHECKPOINTS:-checkpoints-$SLURM_JOB_ID}
mkdir -p "$checkpoints"
before=$(ls "$checkpoints")

srun --mpi=pmix --kill-on-bad-exit troupe train "$@" --checkpoint "$checkpoints" --resume
status=$?
if ((status == 0 || status == 2)); then exit $status; fi # Finished, or refused.

# A fault that repeats must not loop: three attempts in a row that add no checkpoint end the job.
failures=$checkpoints.failures
if ((status == 75)) || [[ $(ls "$checkpoints") != "$before" ]]; then : >"$failures"; else echo $status >>"$failures"; fi
if (($(wc -l <"$failures") < 3)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
