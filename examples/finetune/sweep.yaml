# Needs `pip install -r requirements.txt`, and downloads distilgpt2 (350 MB) once.
run: train.py:train
parameters:
  lr: [3e-4, 1e-4, 1e-3, 3e-5, 1e-6, 1e-1]
  batch_size: 8
search: grid
env: {HF_HUB_DISABLE_TELEMETRY: "1", HF_HUB_DISABLE_PROGRESS_BARS: "1"}
