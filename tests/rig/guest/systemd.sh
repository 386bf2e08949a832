# shellcheck shell=bash
# Debian's systemd as process 1 of a cluster's node, on a root that can be written to.

# mount_layers DIRECTORY: the host's files, with systemd and Slurm over them, and all changes in memory.
mount_layers() {
  local layers=/run/layers
  modprobe overlay
  mkdir -p "$1" $layers/{system,changes,work}
  mount -t 9p -o trans=virtio,msize=512000,ro,cache=loose,noxattr system $layers/system
  mount -t overlay -o lowerdir=$layers/system:/,upperdir=$layers/changes,workdir=$layers/work - "$1"
}

# Replaces the host's services, packages, users and identity, in the root that is the current directory.
configure_root() {
  local directory
  mkdir -p etc/slurm etc/munge shared
  for directory in etc/systemd etc/slurm etc/munge var/lib/dpkg var/log; do
    mount -t tmpfs -o mode=755 - $directory
  done
  # Nothing starts but what tests/rig/cluster/etc asks for, since each unit is slow to emulate.
  rm -rf usr/lib/systemd/system/*.target.wants usr/lib/systemd/system-*generators \
    etc/{fstab,hosts,hostname,machine-id,default/qptrace} .dockerenv
  cp -r --remove-destination "$WORKSPACE/tests/rig/cluster/etc" .
  cp /run/hosts etc/hosts
  echo "node$NODE" >etc/hostname
  printf '%032x\n' "$NODE" >etc/machine-id
  mkdir var/lib/dpkg/{info,updates}
  : >var/lib/dpkg/status
}

# The agent calls this under `set -e`.
become_systemd() {
  local directory
  mount_layers /run/root
  cd /run/root || return
  configure_root
  for directory in /dev /proc /sys /usr/lib/modules; do mount --rbind $directory .$directory; done
  for directory in /run /run/jobs /run/disk "$COMMON"; do mount --bind "$directory" ".$directory"; done
  mount --bind "$SHARED" shared
  pivot_root . mnt
  umount --lazy /mnt
  exec /usr/lib/systemd/systemd --show-status=false --unit=multi-user.target
}

# install_deb FILE
install_deb() { dpkg --force-unsafe-io --install "$1" >/dev/null; }

# Leaves the journal, with the kernel's messages, and the job's output in $OUT when the script ends.
keep_logs_at_exit() { trap keep_logs EXIT; }

keep_logs() {
  journalctl --output short-precise >"$OUT/journal.log"
  if [[ -e /shared/job/log ]]; then cp /shared/job/log "$OUT/job.log"; fi
}
