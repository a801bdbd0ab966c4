description: Checks the plan for models/llama-8b on h100-sxm.
model: models/llama-8b
card: h100-sxm
vllm_version: '0.36'
workload:
  scripted: true
  agents: 32
  duration: 30
arms:
  defaults:
    label: your flags alone
    flags: --gpu-memory-utilization 0.297 --attention-backend FLASH_ATTN --max-model-len 16384 --max-num-seqs 64 --enable-prefix-caching --enable-prompt-tokens-details
  advised:
    label: the advised line
    flags: --gpu-memory-utilization 0.297 --attention-backend FLASH_ATTN --max-model-len 16384 --kv-offloading-size 32 --max-num-seqs 64 --enable-prefix-caching --enable-prompt-tokens-details
prediction:
  arm: advised
  tasks_per_hour: 12579.6
  tasks_per_hour_range:
  - 10868.77
  - 14554.6
  change: 0.603
  limits:
    later_ttft_s: 10.0
controls: false
plain_benchmark: false
simulation:
  model: models/llama-8b
  seeds: 1
launches: 2
server:
  start: python3 -m serve rig {model} --port {port} {flags}
