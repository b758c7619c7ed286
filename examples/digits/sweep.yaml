run: train.py:train
metric: {name: val_accuracy, goal: maximize}
parameters:
  lr: {min: 1e-3, max: 30, log: true}   # wide on purpose: the highest rates diverge
  batch_size: [16, 32, 64, 128]
  accumulation_steps: {min: 1, max: 4}  # gradient accumulation
  clip_norm: [1.0, 5.0, null]           # null: no clipping
budget: {trials: 30}
