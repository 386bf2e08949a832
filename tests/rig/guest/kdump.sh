# shellcheck shell=bash
# Real crash dumps. $KDUMP_TOOLS is the root of Debian 13's kexec and makedumpfile.

kdump_tool() {
  local libraries=$KDUMP_TOOLS/usr/lib/x86_64-linux-gnu
  "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$KDUMP_TOOLS/usr/$1" "${@:2}"
}

makedumpfile() { kdump_tool bin/makedumpfile --message-level 6 "$@"; }

# arm_kdump COMMANDS: after a panic, a second kernel runs these in $DISK, with /proc/vmcore to read.
arm_kdump() {
  local arguments
  printf 'enter_capture %q\n%s\n' "$KDUMP_TOOLS" "$1" >/run/jobs/capture
  arguments="$(sed 's/crashkernel=[^ ]*//' /proc/cmdline) nr_cpus=1 irqpoll reset_devices CAPTURE=1"
  kdump_tool sbin/kexec --kexec-file-syscall --load-panic "$KERNEL_IMAGE" --initrd "$INITRAMFS" \
    --append "$arguments"
}

panic() { echo c >/proc/sysrq-trigger; }

# makedumpfile writes to /tmp, whatever $TMPDIR says, and the tools may lie under that.
enter_capture() {
  KDUMP_TOOLS=/run/tools
  mkdir $KDUMP_TOOLS && mount --bind "$1" $KDUMP_TOOLS && mount -t tmpfs - /tmp
}

# All that the second kernel does.
capture_and_reboot() {
  (cd "$DISK" && set -e && eval "$(</run/jobs/capture)" && : >captured) >"$DISK/capture.log" 2>&1
  sync
  echo b >/proc/sysrq-trigger
}

# Stalls enhanced IPoIB's second queue until the watchdog has fired. Some kernels then reopen the
# interface, so more packets follow, to stall on the new ring.
stall_ib0() {
  send_on_txq ib0 1
  broadcast 100
  card stall_sqn -1
  broadcast 1500
  await_log 'ib0: transmit timeout' 30
  nap 1
  # This sleeps for as long as the reopening holds rtnl_lock, where a read of sysfs would spin.
  ip link set ib0 up
  await_link ib0
  send_on_txq ib0 1
  broadcast 100
}

# overflow_qp INDEX: fills the ring of one of the load's QPs with requests that ask for no completion.
overflow_qp() { load signal_every 0 && qp "$1" post 100 && load signal_every 1; }

# The numbers of NVMe-oF's QPs on the initiator's side in the last scan, but for the admin queue's.
nvme_io_qpns() {
  tail -n 1 "$OUT/scan.out" |
    jq -r '[.queues[] | select(.owner == "nvme_rdma").lqpn] | sort[1:] | join(",")'
}
