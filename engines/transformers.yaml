name: transformers
program: transformers
install: pip install torch 'transformers[serving]'
rank: {gpu: 4, cpu: 1}

launch:
  args:
    - [serve, "{model}"]
    - [--host, 127.0.0.1, --port, "{port}"]
    - [--max-model-len, "{max_model_len}"]
    - [--default-seed, "{seed}"]
    - [--continuous-batching]
  env:
    HF_HUB_DISABLE_TELEMETRY: "1"
    HF_HUB_DISABLE_UPDATE_CHECK: "1"

cpu:
  args:
    - [--device, cpu, --dtype, float32]
    - [--cb-num-blocks, "128", --cb-block-size, "128", --cb-max-batch-tokens, "256"]

wire:
  takes_name: false
