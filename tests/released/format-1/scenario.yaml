format: 1
description: Is MTP worth it with a small cache?
model: qwen3.5-27b-int4
card: h100-sxm
server:
  start: vllm serve {model} --host 127.0.0.1 --port {port} {flags}
  start_timeout: 600
flags: --max-model-len 16384 --max-num-seqs 16 --mamba-ssm-cache-dtype bfloat16
workload: { scripted: true, agents: 2, limit: 4 }
plain_benchmark: { streams: 1, requests_per_stream: 1, output_tokens: 20 }
arms:
  baseline:
    label: no speculation
    flags: --num-gpu-blocks-override 104
  mtp-1:
    label: MTP 1
    flags: --spec-method mtp --spec-tokens 1 --num-gpu-blocks-override 59
    simulation: { acceptance: [0.8] }
simulation:
  solve_rate: 0.5
