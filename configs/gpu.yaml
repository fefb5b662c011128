# One vLLM replica on every GPU.
models:
  - model: Qwen/Qwen2.5-7B-Instruct
    engine: vllm
    gpus: all
