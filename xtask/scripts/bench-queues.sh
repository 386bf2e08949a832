# shellcheck shell=bash
# Watches many QPs, each with a CQ of its own, and leaves the figures in files. Runs in the guest.
set -e

# The interval is long enough for every QP to move, and for the trace to be written, between two passes.
interval=(--interval 2s --stall-after 10s)
passes=5

cpu_ns() {
  local task ns total=0
  for task in "/proc/${watch_pid:?}"/task/*; do
    read -r ns _ <"$task/schedstat"
    total=$((total + ns))
  done
  echo $total
}

sampler_has_run() { [[ $(<"$sampler/schedstat") != "$1" ]]; }

# Ends when the next pass is over and its records are written.
await_pass() {
  await 5 sampler_has_run "$(<"$sampler/schedstat")"
  nap 1
}

# median_pass COMMAND...: the instructions of all threads for a pass that follows the command.
median_pass() {
  local pass before
  for ((pass = 0; pass < passes; pass++)); do
    before=$(cpu_ns)
    "$@"
    await_pass
    echo $(($(cpu_ns) - before))
  done | sort -n | sed -n "$((passes / 2 + 1))p"
}

move_all() { load post 1 && settle; }

# expect_exact QUEUES CONDITION: the summary has so many QPs of the load whose counts are so.
expect_exact() {
  local exact
  exact=$(tail -n 1 watch.out | jq "[.queues[] | select(.owner == \"qpload\").send | select($2)] | length")
  if ((exact != $1 || $(<watch.status) != 0)); then
    echo "$exact of $1 QPs have exact counts; the exit status was $(<watch.status)"
    cat watch.err
    return 1
  fi
}

# Measures the passes and the memory of the watch that is running, and then ends that watch.
measure_passes() {
  sampler=$(dirname "$(grep -slx sampler "/proc/$watch_pid"/task/*/comm)")
  for _ in 1 2 3 4; do await_pass; done
  median_pass true >idle
  median_pass move_all >moved
  awk '$1 == "VmHWM:" { print $2 * 1024 }' "/proc/$watch_pid/status" >memory
  stop_watch
}

# sample_only QUEUES
sample_only() {
  start_load qps="$1" depth=8
  load post 2
  settle
  start_watch --attach none "${interval[@]}"
  cpu_ns >start
  measure_passes
  expect_exact "$1" ".posted == $passes"
  # Each QP should have one sample from the first look, and one for each move.
  awk -F '[:,]' -v expected=$(($1 * (1 + passes))) '/"owner":"qpload"/ { ours[$6] }
    /^\{"type":"sample"/ && $6 in ours { samples++ } END { print samples - expected }' watch.jsonl >records

  local TIMEFORMAT='%3U %3S'
  { time rdma res show qp >listed; } 2>&1 | awk '{ printf "%.0f\n", ($1 + $2) * 1e9 }' >listing
  (($(grep -c qpload listed) == $1))
  stop_load
}

# with_probes QUEUES: the QPs are all made after the watch has begun.
with_probes() {
  start_watch --attach kprobe "${interval[@]}"
  cpu_ns >start
  start_load qps="$1" depth=8
  measure_passes
  expect_exact "$1" ".posted == $passes and .signaled == $passes and .completed == $passes"
  stop_load
}
