#!/usr/bin/env bash
# The order, results and resuming of scripts/gpu-check, with scripts in place of its programs and of Python.
set -euo pipefail

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cp "$1" "$folder/gpu-check"
cd "$folder"
mkdir bin lib tools
touch gpu.py gpu_decoding.py

# Each notes its call, and what it could see of the results and the carried libraries.
cat >tools/python3 <<'END'
#!/usr/bin/env bash
call="$(basename "$0") $*"
case $call in
  "troupe devices") printf '%s\n' ${DEVICES-cuda:0} && exit ;;
  "python3 -c "*find_spec*) exit "${NO_TORCH-0}" ;;
  "python3 -c "*) exit ;;
esac
echo "$call; $(wc -l <results/results.txt) results; libraries ${LD_LIBRARY_PATH-none}" >>calls
echo "output of $call"
[[ $call != *"${HANGS-nothing}"* ]] || sleep infinity
[[ $call != *"${FAILS-nothing}"* ]]
END
chmod +x tools/python3
for program in troupe gpu_pipeline_check gpu_calls_check gpu_nccl_check; do cp tools/python3 "bin/$program"; done
export PATH=$folder/tools:$PATH
unset LD_LIBRARY_PATH

fail() { echo "line ${BASH_LINENO[1]}: $*" && cat output calls && exit 1; }
expect() { grep -Eq -- "$1" "$2" || fail "$2 lacks \"$1\""; }
expect_calls() { [[ $(wc -l <calls) == "$1" ]] || fail "there should be $1 calls"; }

# run STATUS ARGUMENT...
run() {
  local status=0
  : >calls
  ./gpu-check run "${@:2}" >output 2>&1 || status=$?
  [[ $status == "$1" ]] || fail "the exit status is $status, and should be $1"
}

run 2
expect "call gpu-check pack first" output
tar -czf programs.tar.gz bin lib
DEVICES=cpu run 2
expect "finds no GPU" output
run 2 nonsense
expect 'no step "nonsense"' output
run 2 --seconds 0

# The end of a slot is no verdict on a step.
HANGS="devices --check" run 3 --seconds 2
expect "^unfinished +kernels" output
expect "gpu-check run kernels pipeline attention" output
rm -r results

# A failure stops nothing, and each result is on disk before the next step starts.
FAILS="cuda:0,cuda:0" run 1 kernels pipeline attention
expect_calls 3
expect "^gpu_calls_check attention; 2 results; libraries /.*/lib$" calls
expect " pipeline FAILED \(exit status 1" results/results.txt
expect "output of troupe devices --check" results/log.txt

# Going on repeats nothing, and remembers the failure.
run 1
expect_calls 9
expect "^python3 -u .*/gpu.py --runs troupe; 3 results; libraries none$" calls
expect "^python3 -u .*/gpu_decoding.py; 4 results" calls
expect "^skipped +two-gpus" output
DEVICES="cuda:0 cuda:1" run 1
expect_calls 1
run 0 pipeline
run 0
expect_calls 0

# Another build's results do not count.
touch lib/other && tar -czf programs.tar.gz bin lib
NO_TORCH=1 run 0
expect_calls 8
expect " gpt2 skipped \(it needs PyTorch\)" results/results.txt
