# Every chaos pod runs this. It knows nothing of dra-gpu: it locks the device nodes that it finds.
# NAME, KIND (whole, mig or share), COUNT and LIFE (in seconds) come from the pod's spec, and so may GANG.

say() { echo "$NAME $1 $gpus" >>/verifier/journal; }

take_a_slot() {
    # A slot may be freed after it was tried, so one pass proves nothing.
    for slot in 1 2 3 4 1 2 3 4 1 2 3 4; do
        exec 7>"/verifier/slot-$gpu-$slot"
        flock -n 7 && return
    done
    return 1
}

# The simulator counts a GPU's resets and changes of MIG mode, in the first field of its state.
epochs() {
    for gpu in $gpus; do
        read -r uuid <"/verifier/uuid-$gpu"
        read -r _ epoch _ <"/hardware/$uuid/state.json"
        echo "$epoch"
    done
}

check_the_hardware() {
    [ "$(epochs)" = "$epochs_at_start" ] || say reset-under-it
    for gpu in $gpus; do
        read -r mode live <"/hardware/$(cat "/verifier/uuid-$gpu")/status"
        case $KIND:$mode in
        *:lost | whole:whole | share:whole) ;;
        mig:mig) for cap in $caps; do case " $live " in *" $cap "*) continue 2 ;; esac; done && say wrong-hardware ;;
        *) say wrong-hardware ;;
        esac
    done
}

gpus= caps= found=0
for node in /dev/nvidia[0-9]*; do
    [ -e "$node" ] && gpus="$gpus ${node#/dev/nvidia}" found=$((found + 1))
done
for node in /dev/nvidia-caps/nvidia-cap*; do
    [ -e "$node" ] && caps="$caps ${node##*-cap}"
done
[ "$found" = "$COUNT" ] || say wrong-count

descriptor=3
for gpu in $gpus; do
    # A reset waits for a GPU's processes, as on real hardware.
    eval "exec $descriptor>/verifier/gpu-$gpu $((descriptor + 2))>/verifier/in-use-$gpu"
    flock -s $((descriptor + 2))
    case $KIND in
    whole) flock -n -x $descriptor ;;
    mig) flock -n -s $descriptor ;;
    share) flock -n -s $descriptor && take_a_slot ;;
    esac || say held-twice
    descriptor=$((descriptor + 1))
done
descriptor=8
for cap in $caps; do
    eval "exec $descriptor>/verifier/cap-$cap"
    flock -n $descriptor || say held-twice
    descriptor=$((descriptor + 1))
done

epochs_at_start=$(epochs)
[ -n "$STUBBORN" ] || trap 'check_the_hardware; say stopped; exit 0' TERM
say started
check_the_hardware
until [ -z "$GANG" ] || [ -e "/verifier/$GANG" ]; do sleep 0.3; done
sleep "$LIFE" &
wait
check_the_hardware
say finished
