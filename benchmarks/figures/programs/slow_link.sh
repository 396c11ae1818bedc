#!/bin/sh
# Run an Open MPI job whose ranks talk over TCP, through a link with a latency.
#
# Usage: unshare --net slow_link.sh PROGRAM SECONDS COMMAND...
# PROGRAM is the compiled slow_link.c. The script needs root, and a network namespace of its own.
set -eu
address=10.9.0.1
ip link set lo up
ip tuntap add slow mode tun
ip address add "$address/24" dev slow
ip link set slow up mtu 65000
echo 1 >/proc/sys/net/ipv4/conf/slow/accept_local

# TCP's windows are opened wide, as on a cluster, so that they do not limit the bandwidth.
echo 0 >/proc/sys/net/ipv4/tcp_slow_start_after_idle
echo 4096 16777216 16777216 | tee /proc/sys/net/ipv4/tcp_rmem >/proc/sys/net/ipv4/tcp_wmem

# Packets for the host's own address count as local only once they have been through the device.
ip route add "$address" dev slow table 100 initcwnd 256 initrwnd 256 congctl reno
ip rule add priority 10 iif slow lookup local
ip rule add priority 20 to "$address" lookup 100
ip rule add priority 30 lookup local
ip rule delete priority 0

# The link must take a core from a rank as soon as a packet is due.
chrt --fifo 1 true
chrt --fifo 1 "$1" slow "$2" &
link=$!
trap 'kill $link' EXIT
shift 2
OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=slow "$@"
