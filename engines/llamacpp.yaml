name: llamacpp
program: llama-server
install: conda install -c conda-forge llama.cpp
weights: gguf
rank: {gpu: 5, cpu: 2}

launch:
  args:
    - [--model, "{model}"]
    - [--alias, "{name}"]
    - [--host, 127.0.0.1, --port, "{port}"]
    - [--ctx-size, "{max_model_len}"]
    - [--kv-unified]
    - [--metrics]
    - [--no-webui]

gpu:
  args:
    - [--n-gpu-layers, all]

cpu:
  args:
    - [--device, none]
    - [--threads, "{threads}"]
