#!/bin/bash
# Runs the scripts that the host puts in /run/jobs/1, /run/jobs/2 and so on.
export PATH=/run/bin:/usr/sbin:/usr/bin:/sbin:/bin
export HOME=/run/tmp TMPDIR=/run/tmp OUT=/run/out DISK=/run/disk

for helpers in "$WORKSPACE"/tests/rig/guest/*.sh; do
  # shellcheck source=/dev/null
  . "$helpers"
done

if [[ $CAPTURE ]]; then capture_and_reboot; fi

# On a node of the cluster, systemd may take over as process 1. It then starts this script anew.
if [[ $NODE && $$ == 1 ]]; then
  set -e
  join_cluster
  if [[ $WITH_SYSTEMD ]]; then become_systemd; fi
  set +e
fi

# The card and the load need this module if they were built with MLNX_OFED's headers.
if grep -q mlx_compat "$MODULES/vhca.mod.c"; then modprobe mlx_compat; fi

for ((number = 1; ; number++)); do
  job=/run/jobs/$number
  until [[ -d $job ]]; do nap 0.05; done
  # $OUT is in memory, so that a busy host cannot delay a script that writes there.
  mkdir -m 1777 $OUT
  # shellcheck source=/dev/null
  (cd $OUT && . "$job/script") </dev/null >>"$job/output" 2>&1
  status=$?
  cp -r $OUT/. "$job/out"
  rm -rf $OUT
  echo $status >"$job/status"
done
