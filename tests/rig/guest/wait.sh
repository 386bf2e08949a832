# shellcheck shell=bash
# Waiting, on the guest's clock. Starting a process is slow under emulation, so these start few.

exec {never_readable}<> <(:)

# nap SECONDS: `sleep`, without a process.
nap() { read -r -t "$1" -u "$never_readable" || true; }

# await SECONDS COMMAND...: retries the command until it succeeds.
await() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@"; do
    if ((SECONDS > deadline)); then
      echo "gave up waiting for: $*" >&2
      return 1
    fi
    nap 0.02
  done
}

# prints VALUE COMMAND...: whether the command prints exactly this.
prints() { [[ $("${@:2}") == "$1" ]]; }

# holds FILE PATTERN: whether a line of the file matches the regular expression.
holds() {
  local line
  [[ -r $1 ]] || return
  while IFS= read -r line; do
    if [[ $line =~ $2 ]]; then return; fi
  done <"$1"
  return 1
}

# await_log PATTERN SECONDS: waits for a kernel message.
await_log() {
  local log reader status=0
  exec {log}< <(exec timeout "$2" dmesg --follow)
  reader=$!
  grep -qE "$1" <&"$log" || status=$?
  exec {log}<&-
  kill "$reader" 2>/dev/null || true
  if ((status)); then echo "gave up waiting for the kernel to print: $1" >&2; fi
  return $status
}
