# shellcheck shell=bash
# The packaged unit, with no systemd.

# start_service: runs its command as "watch", with its traces in logs and its metrics in metrics.
start_service() {
  local command
  command=$(sed -n 's/^ExecStart=//p' "$WORKSPACE/packaging/qptrace.service")
  mkdir -p metrics
  rm -f watch.err
  LOGS_DIRECTORY=logs TEXTFILE_DIRECTORY=metrics bash -c "exec $command" >watch.out 2>watch.err &
  # shellcheck disable=SC2034 # stop_watch reads it.
  watch_pid=$!
  await 30 holds watch.err watching
}
