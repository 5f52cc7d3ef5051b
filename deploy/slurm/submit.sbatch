#!/bin/bash
# sbatch submit.sbatch, from the folder of job.toml, with dmapdist on PATH.
# This job holds only the client and the scheduler. They submit the workers.
#SBATCH --job-name=dmapdist
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

dmapdist run --config job.toml --json &
client=$!
# Either signal makes the client save a checkpoint and exit with 75. USR1 comes a minute before the time limit.
# TERM comes from scancel, or from a preemption, after which SLURM requeues the job by itself.
trap 'signalled=1; kill -TERM "$client"' USR1
trap 'signalled=1; cancelled=1; kill -TERM "$client"' TERM
signalled=1
while [[ -n $signalled ]]; do  # a signal cuts the wait short
    signalled=
    wait "$client"
    code=$?
done
if [[ $code == 75 && -z ${cancelled:-} && ${SLURM_RESTART_COUNT:-0} -lt 5 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
