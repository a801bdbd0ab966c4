description: Checks the plan for qwen3.5-27b-int4 on rtx-5090.
model: qwen3.5-27b-int4
card: rtx-5090
workload:
  agents: 2
  limit: 6
arms:
  none:
    flags:
    - --max-model-len 8192
    - --max-num-seqs 128
    - --enable-prefix-caching
    - --enable-prompt-tokens-details
    - --enable-auto-tool-choice
    - --tool-call-parser qwen3_coder
    - --reasoning-parser qwen3
    - --language-model-only
  mtp-1:
    flags:
    - --speculative-config '{"method":"mtp","num_speculative_tokens":1}'
    - --max-model-len 8192
    - --max-num-seqs 128
    - --enable-prefix-caching
    - --enable-prompt-tokens-details
    - --enable-auto-tool-choice
    - --tool-call-parser qwen3_coder
    - --reasoning-parser qwen3
    - --language-model-only
simulation:
  model: qwen3.5-27b-int4
