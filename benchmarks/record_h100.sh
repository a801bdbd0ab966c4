#!/usr/bin/env bash
# Record the weightless 27B hybrid on one H100, in about ten minutes: runs that test the simulator, then MTP with memory
# to spare. Servers start side by side, since a first start compiles kernels for minutes, and are loaded one at a time.
# Usage: record_h100.sh RIG OUT      RIG is an unpacked rig/pack_gpu.py archive; `loadgen` must be on the PATH.
set -uo pipefail
set -f  # the flags are split on white space below, and hold brackets
rig=$1 out=$2 here=$(dirname "$0")
mkdir -p "$out"
trap 'kill $(jobs -p) 2>/dev/null' EXIT

drafts() {
  echo "--speculative-config {\"method\":\"$1\",\"num_speculative_tokens\":$2,\"rejection_sample_method\":\"synthetic\",\"synthetic_acceptance_rates\":[$3]}"
}
graphs='{"mode":0,"cudagraph_mode":"FULL_AND_PIECEWISE","cudagraph_capture_sizes":[1,2,4,8,16,64,128,256,416,512,832,1248]}'
common="--max-model-len 16384 --max-num-seqs 16 --max-num-batched-tokens 2048 --mamba-ssm-cache-dtype bfloat16
        --enable-prefix-caching --compilation-config $graphs"
declare -A port=([plain-245]=8201 [mtp1-200]=8202 [ngram3-92]=8203) pid flags=(
  [plain-245]="$common --num-gpu-blocks-override 245"
  [mtp1-200]="$common --num-gpu-blocks-override 200 $(drafts mtp 1 0.8)"
  [ngram3-92]="$common --num-gpu-blocks-override 92 $(drafts ngram 3 0.15,0.08,0.05)"
)

for server in "${!port[@]}"; do
  bash "$rig/serve.sh" --port "${port[$server]}" ${flags[$server]} >"$out/$server.log" 2>&1 &
  pid[$server]=$!
done
for server in "${!port[@]}"; do
  while kill -0 "${pid[$server]}" && ((SECONDS < 420)); do
    grep -qs "Application startup complete" "$out/$server.log" && break
    sleep 1
  done
done
echo "== servers settled at $SECONDS s"

measure() {
  echo "== $1/$2 at $SECONDS s"
  timeout 240 loadgen run --url "127.0.0.1:${port[$1]}" --card h100-sxm --out "$out/$1/$2" "${@:3}" -- ${flags[$1]}
}

python3 "$here/rig/random_workload.py" short 32 >"$out/short.jsonl"
python3 "$here/rig/random_workload.py" long 4 >"$out/long.jsonl"

measure plain-245 plain-1-streams --plain --agents 1 --limit 2 --output-tokens 100
measure plain-245 plain-8-streams --plain --agents 8 --limit 8
measure plain-245 plain-prefill --plain --agents 1 --limit 6 --prompt-tokens 3000 --output-tokens 4
measure mtp1-200 plain-4-streams --plain --agents 4 --limit 4
measure plain-245 suite-12-agents --scripted --agents 12 --limit 24
measure mtp1-200 short-8-agents --trace "$out/short.jsonl" --agents 8
measure ngram3-92 plain-4-streams --plain --agents 4 --limit 4
measure ngram3-92 suite-3-agents --scripted --agents 3 --limit 9
measure mtp1-200 long-2-agents --trace "$out/long.jsonl" --agents 2
measure mtp1-200 suite-1-agent --scripted --agents 1 --limit 3
measure mtp1-200 suite-10-agents --scripted --agents 10 --limit 20
measure plain-245 long-4-agents --trace "$out/long.jsonl" --agents 4
for server in plain-245 mtp1-200; do measure $server suite-4-agents --scripted --agents 4 --limit 32; done
