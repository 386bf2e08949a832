# shellcheck shell=bash
# Each `under_` function measures one tracer, and leaves the instructions for each request and each
# packet in the files "requests" and "packets". Runs in the guest.
set -e

units=(requests packets)
# A whole number of laps of every ring, so that each run takes the same branches.
rounds=256
# Over a second of the same load, in which the default mode moves busy hooks to fentry.
warm_up_rounds=$((12 * rounds))
declare -A truth

# run_load UNIT ROUNDS: prints the instructions for each.
run_load() {
  if [[ $1 == requests ]]; then
    load bench "$2" && load ns_per_wr
  else
    card drop_events 1 && load bench_packets "$2" && card drop_events 0 && load ns_per_packet
  fi
}

# measure UNIT [WARM-UP ROUNDS]: also sets truth[UNIT] to the number sent.
measure() {
  local before warm_up=${2:-$rounds}
  before=$(load posted)
  run_load "$1" "$warm_up" >/dev/null
  run_load "$1" $rounds >cost
  mv cost "$1"
  case $1 in
  requests) truth[$1]=$(($(load posted) - before)) ;;
  packets) truth[$1]=$((16 * (warm_up + rounds))) ;;
  esac
}

# expect WHAT COUNTED TRUTH
expect() {
  if [[ $2 != "$3" ]]; then
    echo "$1: counted $2, but the truth is $3"
    return 1
  fi
}

# The summary's lost events, then posted and completed for the load's queue, then for ib0's.
watch_counts() {
  tail -n 1 watch.out | jq -j --argjson qpn "$(load qpn)" '[.coverage.lost_events,
    (($qpn, null) as $lqpn | [.queues[] | select(.lqpn == $lqpn).send]
      | (map(.posted), map(.completed)) | add)] | map(tostring) | join(" ")'
}

under_nothing() {
  measure requests
  measure packets
}

under_bpftrace() {
  local unit map
  for unit in "${units[@]}"; do
    __BPFTRACE_NOTIFY_PROBES_ATTACHED=1 "${bpftrace[@]:?}" -f json \
      "$WORKSPACE/xtask/scripts/bpftrace/$unit-$1.bt" >"$unit.counts" 2>&1 &
    await 300 holds "$unit.counts" 'PROBES_ATTACHED|ERROR'
    measure "$unit"
    kill $!
    wait $!
    for map in posted $([[ $unit == packets ]] || echo completed); do
      expect "$unit $map" "$(grep -F "\"@$map\"" "$unit.counts" | jq '[.data[][]] | add')" "${truth[$unit]}"
    done
  done
}

under_watch() {
  local unit warm_up=$warm_up_rounds
  if [[ $* == *--attach* ]]; then warm_up=$rounds; fi
  start_watch "$@"
  for unit in "${units[@]}"; do measure "$unit" $warm_up; done
  stop_watch
}

under_probes() {
  under_watch "$@"
  expect counts "$(watch_counts)" \
    "0 ${truth[requests]} ${truth[requests]} ${truth[packets]} ${truth[packets]}"
}

under_latency() {
  under_probes --latency "$@"
  expect "QPs with over 10 timed requests" \
    "$(tail -n 1 watch.out | jq '[.queues[] | select(.latency.samples > 10)] | length')" 1
}

under_filter() {
  under_watch --lqpn 1
  expect counts "$(watch_counts)" "0 null null null null"
}

# expect_head REPORT: the ring's head is all that the load has ever posted.
expect_head() {
  expect "ring head" "$(jq -s --argjson qpn "$(load qpn)" \
    'last.queues[] | select(.lqpn == $qpn).ring.head' "$1")" "$(load posted)"
}

under_sampling() {
  under_watch --attach none
  expect_head watch.out
}

under_scan() {
  (until [[ -e over ]]; do qptrace scan >/dev/null; done) &
  # The first scan is well under way by then.
  nap 0.5
  under_nothing
  touch over
  wait $!
  scan
  expect_head scan.out
}
