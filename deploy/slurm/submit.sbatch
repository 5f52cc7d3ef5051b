#!/bin/bash
# sbatch submit.sbatch, from the folder of job.toml, with dmapdist on PATH.
# This job holds only the client and the scheduler. They submit the workers.
#SBATCH --job-name=dmapdist
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@60
#SBATCH --requeue
#SBATCH --open-mode=append

dmapdist run --config job.toml --json &
client=$!
# A minute before the time limit the client saves a checkpoint and exits with 75.
trap 'kill -TERM "$client"; stopped=1' TERM
wait "$client"
code=$?
if [[ -n ${stopped:-} ]]; then
    wait "$client"
    code=$?
fi
if [[ $code == 75 && ${SLURM_RESTART_COUNT:-0} -lt 5 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
