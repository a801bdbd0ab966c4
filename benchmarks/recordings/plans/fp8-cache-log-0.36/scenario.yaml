description: Checks the plan for models/qwen3-4b on h100-sxm.
model: models/qwen3-4b
card: h100-sxm
vllm_version: '0.36'
workload:
  trace: check-h100-sxm.jsonl
  agents: 16
  duration: 30
  trace_format: sessions
arms:
  defaults:
    label: your flags alone
    flags: --gpu-memory-utilization 0.25 --attention-backend FLASH_ATTN --max-model-len 16384 --max-num-seqs 64 --enable-prefix-caching --enable-prompt-tokens-details
  advised:
    label: the advised line
    flags: --gpu-memory-utilization 0.25 --attention-backend FLASH_ATTN --max-model-len 16384 --kv-cache-dtype fp8 --max-num-seqs 64 --enable-prefix-caching --enable-prompt-tokens-details
prediction:
  arm: advised
  tasks_per_hour: 9853.89
  tasks_per_hour_range:
  - 8523.61
  - 11391.1
  change: 1.266
  limits:
    later_ttft_s: 10.0
controls: false
plain_benchmark: false
simulation:
  model: models/qwen3-4b
  seeds: 1
launches: 2
server:
  start: python3 -m serve rig {model} --port {port} {flags}
