name: lmdeploy
program: lmdeploy
install: pip install lmdeploy
rank: {gpu: 3}

launch:
  args:
    - [serve, api_server, "{model}"]
    - [--model-name, "{name}"]
    - [--server-name, 127.0.0.1, --server-port, "{port}"]
    - [--session-len, "{max_model_len}"]
    - [--enable-prefix-caching]
  env:
    TRITON_CACHE_DIR: "{cache_dir}/triton"
    HF_HUB_DISABLE_TELEMETRY: "1"

gpu:
  args:
    - [--tp, "{group_size}"]
