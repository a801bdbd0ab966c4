description: Checks the plan for ../models/llama-8b on h100-sxm.
model: ../models/llama-8b
card: h100-sxm
vllm_version: '0.36'
workload:
  scripted: true
  agents: 24
  duration: 30
arms:
  advised:
    label: the advised line
    flags: --gpu-memory-utilization 0.297 --attention-backend FLASH_ATTN --max-model-len 16384 --kv-cache-dtype fp8 --max-num-seqs 64 --enable-prefix-caching --enable-prompt-tokens-details --attention-config.flash_attn_version 3
controls: false
plain_benchmark: false
simulation:
  model: ../models/llama-8b
  seeds: 1
launches: 2
server:
  start: python3 -m serve rig {model} --port {port} {flags}
