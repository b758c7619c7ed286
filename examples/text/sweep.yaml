run: train.py:train
parameters:
  lr: {min: 1e-4, max: 1, log: true}
  batch_size: [16, 32, 64]
  accumulation_steps: [1, 2]
  warmup: [0, 0.1]              # a share of the training
  dropout: [0.0, 0.1]
budget: {trials: 12}
