name: sglang
program: sglang
install: pip install sglang
rank: {gpu: 2}

launch:
  args:
    - [serve, "{model}"]
    - [--served-model-name, "{name}"]
    - [--host, 127.0.0.1, --port, "{port}"]
    - [--nccl-port, "{internal_port}"]
    - [--context-length, "{max_model_len}"]
    - [--random-seed, "{seed}"]
    - [--enable-metrics]
    - [--enable-cache-report]
  env:
    SGLANG_CACHE_DIR: "{cache_dir}/sglang"
    GLOO_SOCKET_IFNAME: lo
    HF_HUB_DISABLE_TELEMETRY: "1"

gpu:
  args:
    - [--tp-size, "{group_size}"]

wire:
  health: /ready
