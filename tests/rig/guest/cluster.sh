# shellcheck shell=bash
# A node of the cluster. One script runs on all nodes at once, each with its own $NODE.
# shellcheck disable=SC2153 # The host sets $NODE.

# Every node has this directory of the host. tests/src/cluster is the other side.
COMMON=/run/common
SHARED=$COMMON/shared
# A node waits this many seconds for what another node does. That one may be held up by the host.
PATIENCE=300

# add_interface NAME PCI_SLOT SEGMENT MTU. The switch finds a node by the last byte of its address.
add_interface() {
  local found=("/sys/bus/pci/devices/0000:00:$2.0"/virtio*/net/*)
  ip link set "${found[0]##*/}" name "$1" address "02:00:00:00:0$3:0$NODE" mtu "$4" up
}

# Gives the node its name, its interfaces and the shared directory. The agent calls this under `set -e`.
join_cluster() {
  local node
  echo "node$NODE" >/proc/sys/kernel/hostname
  mkdir $COMMON
  mount -t 9p -o trans=virtio,msize=512000,cache=none common $COMMON
  chmod 1777 $SHARED
  echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
  modprobe virtio_net
  add_interface wire0 1c 0 9500
  add_interface lan0 1d 1 1500
  ip -batch - <<<"link set lo up
    address add 198.51.100.$NODE/24 dev lan0"
  echo '127.0.0.1 localhost' >/run/hosts
  for ((node = 1; node <= NODES; node++)); do echo "198.51.100.$node node$node"; done >>/run/hosts
  mount --bind /run/hosts /etc/hosts
}

# Ends the script at the first command that fails, and says which.
stop_at_errors() {
  set -eE
  trap 'echo "failed with status $?: $BASH_COMMAND" >&2' ERR
}

# Sets the node's time of day to the host's, as NTP would. A busy node's clock falls behind.
align_clock() {
  local stamp=$COMMON/clock-$NODE
  echo >"$stamp" && date --set "@$(stat -c %.9Y "$stamp")" >/dev/null
}

# Waits until every node has come as far. It fails if one has ended its script without doing so.
meet() {
  local node meetings=$COMMON/meetings
  meeting=$((meeting + 1))
  : >"$meetings/$meeting-$NODE"
  for ((node = 1; node <= NODES; node++)); do
    until [[ -e $meetings/$meeting-$node ]]; do
      if [[ -e $meetings/left-$node && ! -e $meetings/$meeting-$node ]]; then
        echo "node$node has ended its script" >&2
        return 1
      fi
      nap 0.2
    done
  done
}

# on N COMMAND...: once all have come as far, node N runs the command, and the others wait for that.
on() {
  local status=0
  meet || return
  if ((NODE == $1)); then
    "${@:2}"
    status=$?
  fi
  meet && return $status
}

# patiently COMMAND...: retries a command that waits for another node, or that is costly to start.
patiently() {
  local deadline=$((SECONDS + PATIENCE))
  until "$@"; do
    if ((SECONDS > deadline)); then
      echo "gave up waiting for: $*" >&2
      return 1
    fi
    nap 0.5
  done
}

ask_host() {
  local refusal request=$COMMON/requests/$NODE-$BASHPID-${EPOCHREALTIME/./}
  echo "$*" >"$request"
  await $PATIENCE test -s "$request.answer" || return
  refusal=$(<"$request.answer")
  rm "$request.answer"
  if [[ $refusal ]]; then
    echo "$refusal" >&2
    return 1
  fi
}

# set_link FROM TO STATE: what the wire does to the frames from one node to another. The state is
# sound, cut, "lossy ONE_IN" or "slow MILLISECONDS".
set_link() { on 1 ask_host link "$@"; }

# cut_off N: the wire loses every frame to and from this node, whose carrier stays.
cut_off() {
  local other
  for ((other = 1; other <= NODES; other++)); do
    if ((other == $1)); then continue; fi
    set_link "$1" $other cut && set_link $other "$1" cut || return
  done
}

await_carrier() { await $PATIENCE holds /sys/class/net/wire0/carrier "$1"; }

# pull_cable N, plug_cable N: the node's wire0 loses its carrier, and gets it back.
pull_cable() { on 1 ask_host pull "$1" && on "$1" await_carrier 0; }
plug_cable() { on 1 ask_host plug "$1" && on "$1" await_carrier 1; }

# Undoes the faults of every link and cable.
mend_wire() { on 1 ask_host mend && await_carrier 1 && meet; }

# start_fabric FABRIC [CARD PARAMETERS]: gives each node an RDMA device on the wire, with the address
# 192.0.2.$NODE. The fabric is the virtual card's infiniband or roce, or it is soft-roce.
start_fabric() {
  case $1 in
  soft-roce)
    load_rxe virtio_net && ip address add "192.0.2.$NODE/24" dev wire0 &&
      rdma link add rxe0 type rxe netdev wire0
    ;;
  infiniband) join_wire "$NODE" timeout_factor=4 "${@:2}" ;;
  roce) join_wire "$NODE" timeout_factor=4 roce=1 "${@:2}" ;;
  *)
    echo "the fabric is infiniband, roce or soft-roce, and not \"$1\"" >&2
    false
    ;;
  esac && meet
}
