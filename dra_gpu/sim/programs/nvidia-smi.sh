#!/bin/sh
# Stands in for nvidia-smi, with shell built-ins only. It lists the GPUs whose device nodes are beside it:
# all of them in the simulator's folder, and the container's own when it is mounted as /usr/bin/nvidia-smi.
# A reset and persistence mode need dra-gpu's Python, so those work on the node and in dra-gpu's image.

case $0 in
*/usr/bin/nvidia-smi) root=${0%/usr/bin/nvidia-smi} ;;
usr/bin/nvidia-smi) root=. ;;
./nvidia-smi) root=../.. ;;
*) root= ;;
esac
gpus=$root/simulator/gpus
on_node() { [ -d "$gpus" ]; }

fail() {
    printf '%s\n' "$2"
    exit "$1"
}
invalid() { fail 2 "Invalid combination of input arguments. Please run 'nvidia-smi -h' for help."; }

for facts in "$root"/lib/firmware/nvidia/*/gsp_simulated.bin; do :; done
[ -r "$facts" ] || fail 12 "NVIDIA-SMI couldn't find the simulated driver's files in $root/lib/firmware/nvidia."
slots=' ' capabilities=' '
while read -r kind key value; do
    case $kind in
    driver) driver=${value% *} cuda=${value#* } ;;
    gpu)
        eval "gpu_$key=\$value"
        case $slots in *" $key "*) ;; *) slots="$slots$key " ;; esac
        ;;
    mig)
        eval "mig_$key=\$value"
        case $capabilities in *" $key "*) ;; *) capabilities="$capabilities$key " ;; esac
        ;;
    esac
done <"$facts"

action=summary wanted= policy= format=
[ "${1-}" = compute-policy ] && policy=1 action= && shift
while [ $# -gt 0 ]; do
    option=$1
    shift
    case $option in
    --*=*) set -- "${option#*=}" "$@" && option=${option%%=*} ;;
    esac
    case $option in
    -i | --id | -c | --compute-mode | -pm | --persistence-mode | --set-timeslice | --query-gpu | --format)
        [ -n "${1-}" ] || fail 2 "Missing value for $option argument. Please run 'nvidia-smi -h' for help."
        argument=$1
        shift
        ;;
    esac
    case $policy$option in
    -i | --id | 1-i | 1--id) wanted=$argument ;;
    -L | --list-gpus) action=list ;;
    --version) action=version ;;
    -h | --help | 1-h | 1--help) action=help ;;
    -c | --compute-mode) action=set_compute_mode setting=$argument ;;
    -pm | --persistence-mode) action=set_persistence setting=$argument ;;
    -r | --gpu-reset) action=reset ;;
    --query-gpu) action=query fields=$argument ;;
    --format) format=$argument ;;
    1-l | 1--list | 1--set-timeslice)
        [ -z "$action" ] || fail 2 'One, and only one, compute-policy command allowed at a time'
        case $option in
        --set-timeslice) action=set_time_slice setting=$argument ;;
        *) action=list_time_slice ;;
        esac
        ;;
    *) invalid ;;
    esac
done

case $action in
'') invalid ;;
help)
    echo 'Simulated nvidia-smi: [-i GPU] [-L | --version | -c MODE | --query-gpu=FIELDS --format=csv[,noheader]]'
    echo '                      [-i GPU] (-pm 0|1 | --gpu-reset)'
    echo '                      compute-policy [-i GPU] (-l | --set-timeslice 0..3)'
    exit
    ;;
set_compute_mode)
    case $setting in
    0 | DEFAULT) setting=0 label=DEFAULT ;;
    2 | PROHIBITED) setting=2 label=PROHIBITED ;;
    3 | EXCLUSIVE_PROCESS) setting=3 label=EXCLUSIVE_PROCESS ;;
    *) fail 2 "Invalid compute mode: $setting" ;;
    esac
    ;;
set_persistence) case $setting in [01]) ;; *) fail 2 "Invalid persistence mode: $setting" ;; esac ;;
set_time_slice) case $setting in [0-3]) ;; *) fail 2 "Invalid timeslice value: $setting" ;; esac ;;
query) case $format in csv | csv,*) ;; *) fail 2 '"--format=" switch is missing.' ;; esac ;;
esac

[ -e "$root/dev/nvidiactl" ] || fail 9 "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."
if [ "$action" = version ]; then
    printf 'NVIDIA-SMI version  : %s\nNVML version        : %s\n' "$driver" "${driver%.*}"
    printf 'DRIVER version      : %s\nCUDA Version        : %s\n' "$driver" "$cuda"
    exit
fi

# Whether this process may use a MIG device, given the minors of its two capabilities.
has_mig_device() {
    if on_node; then
        case " $live " in *" $1 "*) return 0 ;; *) return 1 ;; esac
    fi
    [ -e "$root/dev/nvidia-caps/nvidia-cap$1" ] && [ -e "$root/dev/nvidia-caps/nvidia-cap$2" ]
}

list() {
    printf 'GPU %s: %s (UUID: %s)\n' "$index" "$name" "$uuid"
    device=0
    for capability in $capabilities; do
        eval "set -- \$mig_$capability"
        if [ "$2" = "$minor" ] && has_mig_device "$capability" "$1"; then
            printf '  MIG %-11s Device %2s: (UUID: %s)\n' "$4" "$device" "$3"
            device=$((device + 1))
        fi
    done
}

summary() {
    [ -n "$matched" ] || printf 'NVIDIA-SMI %s    Driver Version: %s    CUDA Version: %s\n' "$driver" "$driver" "$cuda"
    list
}

query() {
    row= heading= rest=$fields,
    while [ -n "$rest" ]; do
        field=${rest%%,*} rest=${rest#*,}
        case $field in
        index) cell=$index ;;
        name | gpu_name) cell=$name ;;
        uuid | gpu_uuid) cell=$uuid ;;
        driver_version) cell=$driver ;;
        *) fail 2 "Field \"$field\" is not a valid field to query." ;;
        esac
        row=${row:+$row, }$cell heading=${heading:+$heading, }$field
    done
    case $matched$format in csv*noheader*) ;; csv*) printf '%s\n' "$heading" ;; esac
    printf '%s\n' "$row"
}

record() {
    if on_node && [ -w "$gpus/$uuid/settings" ]; then
        echo "$1 $setting" >>"$gpus/$uuid/settings" || exit 255
    else
        fail 4 "$2: Insufficient Permissions"
    fi
}

set_compute_mode() {
    [ "$status" != mig ] || [ "$setting" = 0 ] ||
        fail 3 "Setting compute mode to $label is not supported on a MIG-enabled device."
    record compute-mode "Unable to set the compute mode for GPU $bus"
    printf 'Set compute mode to %s for GPU %s.\nAll done.\n' "$label" "$bus"
}

in_python() {
    on_node && [ -w "$gpus/$uuid/settings" ] || fail 4 "Unable to change GPU $bus: Insufficient Permissions"
    python=@PYTHON@
    [ -x "$python" ] || python=/opt/dra-gpu/bin/python # GPUs made outside the image, used in it
    [ -x "$python" ] || python=python3
    # For one GPU it stays one process, as the real one is, so that a kill ends it.
    [ "$wanted" != "$uuid" ] || exec "$python" -P -m dra_gpu.sim.smi_reset "$root/" "$uuid" "$@"
    "$python" -P -m dra_gpu.sim.smi_reset "$root/" "$uuid" "$@" || result=$?
}
reset() { in_python; }
set_persistence() { in_python "$setting"; }

name_time_slice() {
    case $1 in 0) label=Default ;; 1) label=Short ;; 2) label=Medium ;; 3) label=Long ;; esac
}
has_time_slice() { [ "$status" != mig ] && [ ! -e "$gpus/$uuid/no-time-slice" ]; }

set_time_slice() {
    name_time_slice "$setting"
    failure="Failed to set timeslice policy with value $label for GPU $index "
    has_time_slice || fail 3 "$failure: Not Supported"
    record time-slice "$failure"
    printf 'Successfully set timeslice policy with value %s for GPU %s\n' "$label" "$index"
}

list_time_slice() {
    has_time_slice || fail 3 "Failed to get compute policies for GPU $index : Not Supported"
    on_node || fail 4 "Failed to get compute policies for GPU $index : Insufficient Permissions"
    label=Default
    while read -r kind value; do
        [ "$kind" != time-slice ] || name_time_slice "$value"
    done <"$gpus/$uuid/settings"
    rule=+-------------------------------------+
    [ -n "$matched" ] || printf '%s\n' "$rule" '| GPU compute policies:               |' \
        '| GPU     Name           Value        |' '|=====================================|'
    printf '| %3s     Timeslice      %-12s |\n%s\n' "$index" "$label" "$rule"
}

index=-1 matched= result=0
for slot in $slots; do
    eval "name=\$gpu_$slot"
    minor=${name%% *} name=${name#* }
    [ -e "$root/dev/nvidia$minor" ] || continue
    index=$((index + 1))
    uuid=${name%% *} name=${name#* }
    bus=${name%% *} name=${name#* }
    case ,$wanted, in ,, | *,"$index",* | *,"$uuid",* | *,"$bus",*) ;; *) continue ;; esac
    status=whole live=
    ! on_node || read -r status live <"$gpus/$uuid/status"
    if [ "$status" = lost ]; then
        echo "Unable to determine the device handle for GPU $bus: GPU is lost."
        result=15
    else
        "$action"
    fi
    matched=1
done
[ -n "$matched" ] || fail 6 'No devices were found'
exit "$result"
