# shellcheck shell=bash
# What a tracer can leave behind.

# footprint: one line for each eBPF object, kprobe, trace event, patched function and qptrace process.
footprint() {
  local process
  perl -e '
    my %next_id_command = (program => 11, map => 12, link => 31);
    for my $kind (sort keys %next_id_command) {
      my $attr = pack "LLL", 0, 0, 0;
      while (syscall(321, $next_id_command{$kind}, $attr, length $attr) == 0) {
        my $id = (unpack "LL", $attr)[1];
        print "$kind $id\n";
        $attr = pack "LLL", $id, 0, 0;
      }
      $!{ENOENT} or die "cannot list each $kind: $!";
    }'
  sed 's/^/kprobe /' /sys/kernel/debug/kprobes/list
  # dynamic_events and kprobe_events; RHEL 8 has only the second.
  sed 's/^/event /' /sys/kernel/tracing/{[dk]*_events,set_event}
  sed 's/^/function /' /sys/kernel/tracing/enabled_functions
  for process in /proc/[0-9]*; do
    if [[ $process/exe -ef /run/bin/qptrace ]]; then echo "process ${process#/proc/}"; fi
  done
}
