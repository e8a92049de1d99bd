# Runs and times the functions `step_<name>` of .ci/run, which sources this file and sets $scratch.
# shellcheck shell=bash disable=SC2154

declare -A background=()  # the process of each step that has not been waited for

run_step() (
    echo "== $1"
    SECONDS=0
    # shellcheck disable=SC2064  # the name is wanted as it is now
    trap "record_time $1 \$?" EXIT
    "step_$1"
)

# The step's output is held back until `wait_for`, so that it does not mix with that of the others.
start_in_background() {
    set -m  # a process group of its own, so that it can be stopped together with its children
    run_step "$1" </dev/null >"$scratch/$1.log" 2>&1 &
    background[$1]=$!
    set +m
}

wait_for() {
    local process=${background[$1]:-} status=0
    [[ -n $process ]] || return 0
    wait "$process" || status=$?
    unset "background[$1]"
    cat "$scratch/$1.log"
    return "$status"
}

stop_background_steps() {
    local process
    for process in "${background[@]}"; do
        kill -- "-$process" 2>/dev/null || true
        wait "$process" || true
    done
}

record_time() {
    local name=$1 result=passed cpu
    (($2 == 0)) || result=FAILED
    times >"$scratch/$name.cpu"  # its second line is the children's user and system time: 1m2.5s 0m0.5s
    cpu=$(awk -F '[ms ]+' 'NR == 2 { printf "%d", 60 * ($1 + $3) + $2 + $4 }' "$scratch/$name.cpu")
    echo "== $name $result after $(clock "$SECONDS")"
    table_row "$name" "$(clock "$SECONDS")" "$(clock "$cpu")" "$result" >>"$scratch/times"
}

print_times() {
    [[ -f $scratch/times ]] || return 0
    echo "== minutes and seconds by step; download and cuda run beside the others"
    table_row step elapsed CPU result
    cat "$scratch/times"
    table_row "in all" "$(clock "$SECONDS")"
}

table_row() {
    printf '%-10s %8s %8s  %s\n' "$@"
}

clock() {
    printf '%d:%02d' $(($1 / 60)) $(($1 % 60))
}
