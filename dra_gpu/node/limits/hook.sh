# The runtime runs this on the host once it has made a container's cgroup, and starts the container only if it succeeds.
# Arguments: the folder of requests, the seconds to wait, the holder, the CDI device and its GPUs.
set -eu
folder=$1 seconds=$2
shift 2
fail() { echo "dra-gpu cannot limit the GPU memory of this container: $1" >&2; exit 1; }

state=
while IFS= read -r line || [ -n "$line" ]; do state=$state$line; done
# Annotations come after the PID, and none has a number for its value.
pid=${state#*\"pid\":}
pid=${pid# }
pid=${pid%%[!0-9]*}
[ -n "$pid" ] || fail "the container runtime did not name its process."

cgroup=
while IFS= read -r line; do
  case $line in 0::*) cgroup=${line#0::} ;; esac
done <"/proc/$pid/cgroup"
[ -n "$cgroup" ] || fail "it is not in a cgroup v2."

read -r name </proc/sys/kernel/random/uuid
trap 'rm -f "$folder/$name.request" "$folder/$name.answer"' EXIT
printf '%s\n' "$* $cgroup" >"$folder/$name.request"
# Opened for reading too, the pipe does not block while dra-gpu is away. dra-gpu finds the request when it returns.
[ ! -p "$folder/bell" ] || echo 1<>"$folder/bell"

waited=0
until [ -e "$folder/$name.answer" ]; do
  [ "$waited" -lt $((seconds * 100)) ] || fail "it did not answer in $seconds s. See that its pod runs on this node."
  if [ "$waited" -lt 100 ]; then
    sleep 0.01
    waited=$((waited + 1))
  else
    sleep 0.2
    waited=$((waited + 20))
  fi
done
IFS= read -r answer <"$folder/$name.answer"
[ "$answer" = ok ] || fail "$answer"
