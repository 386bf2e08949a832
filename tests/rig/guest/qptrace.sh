# shellcheck shell=bash
# Running qptrace so that a scenario can read what it did. Each run has a NAME, and leaves
# NAME.out, NAME.err and NAME.status in $OUT.

# mark NAME: notes the guest's time.
mark() { echo "$EPOCHREALTIME" >"$OUT/$1.time"; }

# record NAME COMMAND...: runs the command, whatever its status, between the marks NAME.start and NAME.
record() {
  local name=$1 status=0
  shift
  mark "$name.start"
  "$@" >"$OUT/$name.out" 2>"$OUT/$name.err" || status=$?
  mark "$name"
  echo $status >"$OUT/$name.status"
}

# scan [ARGUMENTS]: records `qptrace scan --json` as "scan", with its trace in scan.jsonl.
scan() { record scan qptrace scan --json -o "$OUT/scan.jsonl" "$@"; }

# use_layout FILE: from now on `qptrace` is given this layout file. /run/bin/qptrace is not.
use_layout() {
  local wrapper
  wrapper=$(mktemp -d)/qptrace
  # shellcheck disable=SC2016
  printf '#!/bin/bash\nexec /run/bin/qptrace "$1" --layout %q "${@:2}"\n' "$1" >"$wrapper"
  chmod +x "$wrapper"
  PATH=${wrapper%/*}:$PATH
}

as_nobody() { setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; }

# start_watch [ARGUMENTS]: starts `qptrace watch --json` as "watch", and waits until it is ready.
# Its trace goes to $TRACE, or else to watch.jsonl.
start_watch() {
  rm -f "$OUT/ready" "$OUT/watch.jsonl"
  qptrace watch --json --duration 0 --ready-file "$OUT/ready" -o "${TRACE:-$OUT/watch.jsonl}" "$@" \
    >"$OUT/watch.out" 2>"$OUT/watch.err" &
  watch_pid=$! watch_output=$OUT/watch.out forgotten_lines=0
  await 30 watch_is_ready_or_gone && [[ -e $OUT/ready ]]
}

watch_is_gone() { ! kill -0 "$watch_pid" 2>/dev/null; }
watch_is_ready_or_gone() { [[ -e $OUT/ready ]] || watch_is_gone; }

# await_watch SECONDS: waits for it to end by itself, and marks "watch".
await_watch() {
  local status=0
  await "$1" watch_is_gone || return
  wait "$watch_pid" || status=$?
  mark watch
  echo $status >"$OUT/watch.status"
}

# stop_watch [SIGNAL]
stop_watch() {
  mark watch.stop
  kill -"${1:-TERM}" "$watch_pid" && await_watch 10
}

# Makes the waits below ignore what watch has printed so far.
forget_findings() { forgotten_lines=$(wc -l <"$watch_output"); }

watch_printed() {
  local lines
  mapfile -s "$forgotten_lines" lines <"$watch_output"
  [[ ${lines[*]} == *"$1"* ]]
}

# await_finding VERDICT [SECONDS]: waits until watch prints such a finding, and marks VERDICT.
await_finding() { await "${2:-10}" watch_printed "\"verdict\":\"$1\"" && mark "$1"; }

# await_outcome OUTCOME [SECONDS]: waits until watch prints a finding with this outcome.
await_outcome() { await "${2:-10}" watch_printed "\"outcome\":\"$1\""; }
