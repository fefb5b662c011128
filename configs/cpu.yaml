# Two replicas of a small model, for a machine with no GPU.
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    engine: transformers
    gpus: none
    replicas: 2
    max_model_len: 2048
