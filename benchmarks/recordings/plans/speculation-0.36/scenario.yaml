description: Checks the plan for models/27b-int4 on h100-sxm.
model: models/27b-int4
card: h100-sxm
vllm_version: '0.36'
workload:
  scripted: true
  agents: 3
  duration: 30
arms:
  defaults:
    label: your flags alone
    flags: --gpu-memory-utilization 0.45 --gdn-prefill-backend triton --mamba-ssm-cache-dtype bfloat16 --attention-backend FLASH_ATTN --max-model-len 16384 --max-num-seqs 32 --enable-prefix-caching --enable-prompt-tokens-details
  advised:
    label: the advised line
    flags: --gpu-memory-utilization 0.45 --gdn-prefill-backend triton --mamba-ssm-cache-dtype bfloat16 --attention-backend FLASH_ATTN --max-model-len 16384 --speculative-config '{"method":"mtp","num_speculative_tokens":3,"rejection_sample_method":"synthetic","synthetic_acceptance_rates":[0.828,0.685,0.567]}' --max-num-seqs 8 --enable-prefix-caching --enable-prompt-tokens-details
prediction:
  arm: advised
  tasks_per_hour: 2156.04
  tasks_per_hour_range:
  - 1744.24
  - 2664.87
  change: 0.425
  limits:
    later_ttft_s: 10.0
controls: false
plain_benchmark: false
simulation:
  model: models/27b-int4
  seeds: 1
launches: 2
server:
  start: python3 -m serve rig {model} --port {port} {flags}
