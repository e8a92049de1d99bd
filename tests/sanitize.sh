#!/usr/bin/env bash
# Runs the tests of every traversal and tail on kernels that a sanitizer watches.
#   tests/sanitize.sh cpu    AddressSanitizer and UndefinedBehaviorSanitizer; needs g++
#   tests/sanitize.sh cuda   compute-sanitizer's memcheck, initcheck and racecheck; needs a GPU
# Further arguments go to pytest. PYTHON names the interpreter, and TOOLS fewer of compute-sanitizer's.
set -euo pipefail
cd "$(dirname "$0")/.."

device=${1:-}
python=${PYTHON:-python3}
export VCOLLECT_BACKEND=native PYTHONPATH=$PWD
# The plain-torch backend has no kernel to watch. A report goes to stderr, which pytest must not hold back.
chosen="$device and not $device-torch and not torch-$device and not cuda_graph" # a capture needs torch's cache
tests=("$python" -m pytest tests/ops/test_{traversals,topk,epilogue}.py --capture=sys)
# Of the output layer's tests, racecheck takes those with no cuBLAS. initcheck takes none: it does not see the stores of
# the tensor memory accelerator.
declare -A of_products=(
    [memcheck]="(test_epilogue and (every_tail or own_kernel or borrow or two_to_the_31)) or"
    [racecheck]="no_product_by_cublas or"
)

# A clean run means nothing unless the sanitizer sees a kernel read past a tensor whose storage was cut short.
overrun="import torch, vcollect as vc
x = torch.zeros(4096, device='$device')
x.untyped_storage().resize_(4 * 4000)
vc.logsumexp(x, 0).item()"

must_report() {
    local finding=$1 output
    shift
    if output=$("$@" "$python" -c "$overrun" 2>&1) || [[ $output != *"$finding"* ]]; then
        printf '%s\nThe sanitizer did not report a deliberate overrun.\n' "$output" >&2
        exit 1
    fi
}

# This has to watch torch's kernels too, or it would miss their writes. Torch's reductions read parts of their own
# scratch that they never wrote, so those reports alone do not count.
check_initialised() {
    log=$(mktemp)
    trap 'rm -f "$log"' EXIT
    compute-sanitizer --tool initcheck --print-limit 0 --show-backtrace no --log-file "$log" "${tests[@]}" -k "$chosen" "$@"
    local all excused
    all=$(sed -n 's/.*ERROR SUMMARY: \([0-9]*\) error.*/\1/p' "$log" | head -1)
    excused=$(grep -c ' at void at::native::reduce_kernel<' "$log" || true)
    echo "initcheck: $all reports, $excused of them in torch's reductions"
    if [[ $all != "$excused" ]]; then
        grep -v 'reduce_kernel<\|by thread\|Address' "$log" | sort | uniq -c >&2
        exit 1
    fi
}

case $device in
cpu)
    # A cache of its own: a program with no compiler would load these libraries, and could not run them.
    VCOLLECT_CACHE_DIR=$(mktemp -d)
    trap 'rm -rf "$VCOLLECT_CACHE_DIR"' EXIT
    export VCOLLECT_CACHE_DIR
    # -O1 compiles three times as fast as vcollect's own -O3. The last such flag wins, so a script appends it.
    printf '#!/bin/sh\nexec g++ "$@" -O1\n' >"$VCOLLECT_CACHE_DIR/g++"
    export CXX="sh '$VCOLLECT_CACHE_DIR/g++' -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    # Python is not built with ASan, so it is preloaded, and with it the library whose `throw` it wraps.
    preload="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
    watch=(env "LD_PRELOAD=$preload" ASAN_OPTIONS=detect_leaks=0)
    must_report heap-buffer-overflow "${watch[@]}"
    "${watch[@]}" "${tests[@]}" -k "$chosen" "${@:2}"
    ;;
cuda)
    export PYTORCH_NO_CUDA_MEMORY_CACHING=1 # an overrun within one of torch's cached blocks would go unseen
    watch=(compute-sanitizer --error-exitcode 1)
    must_report "Invalid __global__ read" "${watch[@]}"
    for tool in ${TOOLS:-memcheck initcheck racecheck}; do
        if [[ $tool == initcheck ]]; then
            check_initialised "${@:2}"
        else
            # vcollect's kernels alone
            "${watch[@]}" --tool "$tool" --kernel-name kns=vcollect_ "${tests[@]}" \
                -k "${of_products[$tool]:-} ($chosen)" "${@:2}"
        fi
    done
    ;;
*)
    echo "usage: $0 cpu|cuda [ARGUMENT OF pytest...]" >&2
    exit 2
    ;;
esac
