#!/bin/sh
# A HealthCheckProgram for Slurm. It drains the node for a fault of its own; a dead peer or a job's
# bug drains nobody. See fleets.md among qptrace's documents.

# Slurm gives it no PATH.
PATH=${PATH:+$PATH:}/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
export PATH LC_ALL=C
umask 077
# Only root may be able to write here, and above here.
directory=${QPTRACE_HEALTH_DIRECTORY:-/var/log/qptrace-health}
kept=50

# Slurm ends a health check after 60 s, and this may run twice.
scan() { timeout -k 2 20 qptrace scan --fail-on node "$@" >/dev/null 2>&1; }

# A drained node fails again and again, and those traces must not push out other incidents.
kind=incident
if [ -e "$directory/failing" ]; then kind=repeat; fi
trace=$directory/$kind-$(date -u +%Y%m%dT%H%M%S.%NZ).jsonl.zst

mkdir -p "$directory" 2>/dev/null
scan -o "$trace"
status=$?
# With no place for a trace, the node still needs its verdict.
if [ $status = 2 ]; then
  scan
  status=$?
fi

case $status in
0) rm -f "$trace" "$directory/failing" ;;
1)
  evidence='no trace could be saved'
  if [ -s "$trace" ]; then evidence="see $trace"; fi
  scontrol update NodeName="${SLURMD_NODENAME:-$(hostname -s)}" State=DRAIN \
    Reason="qptrace: RDMA fault; $evidence" ||
    logger -t qptrace-health "RDMA fault, and scontrol could not drain this node; $evidence"
  if [ -s "$trace" ]; then touch "$directory/failing"; fi
  set -- "$directory/$kind"-*.jsonl.zst
  while [ $# -gt $kept ]; do
    rm -f "$1"
    shift
  done
  ;;
*)
  logger -t qptrace-health "could not observe this node (status $status); run \"qptrace check\""
  rm -f "$trace"
  ;;
esac
exit 0
