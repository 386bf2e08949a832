# shellcheck shell=bash
# tests/rig/job/allreduce.c on Debian's MPI and on the current ones, in a guest that was given --clients.
# A CLIENT is open-mpi-4 or open-mpi-5, both over UCX, or mpich-ucx or mpich-libfabric.

# Prints the name of the client's program.
client_program() {
  if [[ ! $MPICH_5 ]]; then
    echo 'the guest has no clients: give it --clients' >&2
    return 1
  fi
  case $1 in
  open-mpi-4) echo vm-allreduce ;;
  open-mpi-5) echo vm-open-mpi-5 ;;
  mpich-ucx | mpich-libfabric) echo vm-mpich-5 ;;
  *)
    echo "a client is open-mpi-4, open-mpi-5, mpich-ucx or mpich-libfabric, and not \"$1\"" >&2
    return 1
    ;;
  esac
}

# Prints the variables that keep the client's ranks off TCP and shared memory.
client_settings() {
  echo "UCX_TLS=${UCX_TLS:-ib,self}"
  case $1 in
  open-mpi-*)
    echo OMPI_MCA_{btl=self,pml=ucx,pml_ucx_tls=any,pml_ucx_devices=any,mpi_yield_when_idle=1}
    ;;
  mpich-ucx) echo MPIR_CVAR_{NOLOCAL=1,CH4_NETMOD=ucx} ;;
  mpich-libfabric) echo MPIR_CVAR_{NOLOCAL=1,CH4_NETMOD=ofi} FI_PROVIDER=verbs ;;
  esac
}

# start_client CLIENT RANKS: all ranks in this guest, with the launcher's pid in $mpi_pid.
start_client() {
  local launcher
  client=$(client_program "$1") || return
  case $1 in
  open-mpi-4) launcher=(mpirun --allow-run-as-root -H "localhost:$2" --mca plm isolated) ;;
  open-mpi-5) launcher=("$OPEN_MPI_5/bin/mpirun" --allow-run-as-root -H "localhost:$2") ;;
  mpich-*) launcher=("$MPICH_5/bin/mpiexec" -launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1) ;;
  esac
  rm -f "$OUT/mpi.log"
  # shellcheck disable=SC2046 # The settings are several words.
  nice -19 env $(client_settings "$1") "${launcher[@]}" -n "$2" "$client" >"$OUT/mpi.log" 2>&1 &
  mpi_pid=$!
  await 120 holds "$OUT/mpi.log" 'starting the main loop'
}

# Kills the ranks, and waits for their launcher to end.
kill_client() {
  # shellcheck disable=SC2046 # There are several pids.
  kill -KILL $(pidof "$client") && ! wait "$mpi_pid" 2>/dev/null
}
