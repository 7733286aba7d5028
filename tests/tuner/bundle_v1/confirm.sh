#!/bin/sh
# Measures what report.html predicts. It needs nccl-tests or rccl-tests on PATH,
# built with MPI against this runtime. Arguments, such as --hostfile, go to mpirun.
set -e
. "$(dirname -- "$0")/env.sh"
