#!/usr/bin/env bash
# A private Slurm cluster on one Linux machine. Needs root and Debian's
# slurmctld, slurmd, slurm-client, munge and iproute2.
#
#   slurm-lab.sh up           start it (nothing to do if it is already up)
#   slurm-lab.sh run CMD...   run CMD on the login node, in the current folder
#   slurm-lab.sh on HOST CMD...  run CMD on HOST, through a shell as ssh would
#   slurm-lab.sh down         stop it and remove its namespaces; logs are kept
#
# login, node1, node2 and so on each have their own network namespace, hostname and
# /etc/hosts. They share the file system and a bridge that has no route out.
# As on many Debian hosts, each one's own name resolves to 127.0.1.1.
# Each node advertises 4 CPUs and 2 dummy GPUs (gpu:a100).
#
#   SLURM_LAB_DIR    absolute folder for config, state and logs (/tmp/slurm-lab)
#
# `up` also reads:
#   SLURM_LAB_NODES  how many nodes, from 1 to 9 (2)
#   SLURM_LAB_RATE   cap on what a node sends, such as 100mbit
#   SLURM_LAB_SLOW   the one node that has the cap, such as node3 (all)
set -euo pipefail

DIR=${SLURM_LAB_DIR:-/tmp/slurm-lab}
NS=slurmlab-$(cksum <<<"$DIR" | cut -d' ' -f1)  # one set of namespaces per folder
COUNT=${SLURM_LAB_NODES:-2}
export SLURM_CONF=$DIR/etc/slurm.conf PATH=$PATH:/usr/sbin:/sbin

die() { echo "slurm-lab: $*" >&2; exit 1; }

[[ $COUNT == [1-9] ]] || die "SLURM_LAB_NODES must be from 1 to 9"
declare -A ADDR=([login]=10.77.0.10)
NODES=()
for i in $(seq "$COUNT"); do NODES+=("node$i"); ADDR[node$i]=10.77.0.$i; done
[[ ${SLURM_LAB_SLOW:-node1} == node[1-$COUNT] ]] || die "SLURM_LAB_SLOW must be one of ${NODES[*]}"

# on HOST CMD...: replace this shell with CMD on HOST. Only HOST sees the mounts.
on() {
  exec ip netns exec "$NS-$1" unshare --uts sh -ec '
    hostname "$2"
    mount --bind "$1/etc/hosts.$2" /etc/hosts
    mount --bind "$1/etc/nsswitch.conf" /etc/nsswitch.conf
    shift 2; exec "$@"' sh "$DIR" "$@"
}

# A pid file holds "pid start-time", so a reused pid is never taken for a daemon.
born() { awk '$3 != "Z" {print $22}' "/proc/$1/stat" 2>/dev/null; }
alive() { local pid at; [[ -s $DIR/run/$1.pid ]] && read -r pid at <"$DIR/run/$1.pid" && [[ $at && $(born "$pid") == "$at" ]]; }
gone() { ! alive "$1"; }
await() { local end=$((SECONDS + 30)); until "$@"; do ((SECONDS < end)) || return 1; sleep 0.1; done; }
healthy() { local d; for d in "${NODES[@]}" slurmctld munged; do alive "$d" || return 1; done; }
idle() { [[ $(on login timeout 2 sinfo -h -o '%D %t' 2>/dev/null) == "$COUNT idle" ]]; }

# start NAME HOST CMD...: each daemon gets a pid namespace, so that ending the one
# recorded pid also ends all that the daemon started, running jobs included.
start() {
  local name=$1 host=$2; shift 2
  on "$host" setsid unshare --pid --kill-child --mount-proc bash -c '"$@" & wait' init "$@" \
    </dev/null >"$DIR/log/$name.log" 2>&1 &
  echo "$! $(born $!)" >"$DIR/run/$name.pid"; disown
}

configure() {
  rm -rf "$DIR"/{etc,dev,run,state,log}
  mkdir -p "$DIR"/{etc,dev,run,state/ctld,log} "${NODES[@]/#/$DIR/state/}"
  (umask 077; head -c 128 /dev/urandom >"$DIR/etc/munge.key")
  for own in "${!ADDR[@]}"; do
    printf '127.0.0.1 localhost\n127.0.1.1 %s\n' "$own" >"$DIR/etc/hosts.$own"
    for h in "${!ADDR[@]}"; do [[ $h == "$own" ]] || echo "${ADDR[$h]} $h"; done >>"$DIR/etc/hosts.$own"
  done
  printf '%s: files\n' passwd group hosts services protocols >"$DIR/etc/nsswitch.conf"  # no DNS
  for i in 0 1; do mknod "$DIR/dev/gpu$i" c 1 3; done  # copies of /dev/null
  echo "Name=gpu Type=a100 File=$DIR/dev/gpu[0-1]" >"$DIR/etc/gres.conf"
  echo 'CgroupPlugin=cgroup/v1' >"$DIR/etc/cgroup.conf"  # unused, but detecting it fails here
  cat >"$SLURM_CONF" <<CONF
ClusterName=lab
SlurmctldHost=login(${ADDR[login]})
AuthInfo=socket=$DIR/run/munge.sock
StateSaveLocation=$DIR/state/ctld
SlurmdSpoolDir=$DIR/state/%n
SlurmctldPidFile=$DIR/state/ctld.pid
SlurmdPidFile=$DIR/state/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
KillWait=5
GresTypes=gpu
NodeName=node[1-$COUNT] NodeAddr=10.77.0.[1-$COUNT] Sockets=1 CoresPerSocket=4 ThreadsPerCore=1 RealMemory=8000 Gres=gpu:a100:2
PartitionName=lab Nodes=ALL Default=YES
CONF
}

connect() {
  for h in "${!ADDR[@]}"; do ip netns add "$NS-$h"; ip -n "$NS-$h" link set lo up; done
  ip -n "$NS-login" link add br0 up type bridge
  ip -n "$NS-login" addr add "${ADDR[login]}/24" dev br0
  for h in "${NODES[@]}"; do
    ip -n "$NS-login" link add "to-$h" up master br0 type veth peer name eth0 netns "$NS-$h"
    ip -n "$NS-$h" addr add "${ADDR[$h]}/24" dev eth0
    ip -n "$NS-$h" link set eth0 up
    [[ -z ${SLURM_LAB_RATE:-} || ${SLURM_LAB_SLOW:-$h} != "$h" ]] ||
      tc -n "$NS-$h" qdisc add dev eth0 root tbf rate "$SLURM_LAB_RATE" burst 256kb latency 50ms
  done
}

up() {
  healthy && return
  [[ -e $DIR/.slurm-lab || -z $(ls -A "$DIR" 2>/dev/null) ]] || die "$DIR holds other files"
  down; umask 022; mkdir -p "$DIR"; touch "$DIR/.slurm-lab"
  trap down EXIT  # a failed start leaves nothing running
  configure; connect
  start munged login munged -F --socket="$DIR/run/munge.sock" --key-file="$DIR/etc/munge.key" \
    --pid-file="$DIR/state/munged.pid" --seed-file="$DIR/state/munged.seed" --origin=127.0.0.1
  await test -S "$DIR/run/munge.sock" || die "munged did not start; see $DIR/log"
  start slurmctld login slurmctld -D
  for h in "${NODES[@]}"; do start "$h" "$h" slurmd -D; done
  await idle || die "the nodes did not become idle; see $DIR/log"
  trap - EXIT
}

down() {
  for d in node{1..9} slurmctld munged; do
    alive "$d" || continue
    kill -KILL "$(cut -d' ' -f1 "$DIR/run/$d.pid")"
    await gone "$d" || die "$d is still running"
  done
  for h in login node{1..9}; do [[ ! -e /run/netns/$NS-$h ]] || ip netns del "$NS-$h"; done
}

((EUID == 0)) || die "needs root"
[[ $DIR =~ ^/[A-Za-z0-9._/-]{1,80}$ ]] || die "SLURM_LAB_DIR must be a short, plain, absolute path"
case ${1:-}:$# in
  up:1) up ;;
  down:1) down ;;
  run:1) die "run needs a command" ;;
  run:*) shift; alive slurmctld || die "the cluster in $DIR is not up"; on login "$@" ;;
  on:*) [[ ${ADDR[${2:-?}]:-} ]] || die "on needs a host and a command"; on "$2" sh -c "${*:3}" ;;
  *) die "usage: $0 up | down | run CMD... | on HOST CMD..." ;;
esac
