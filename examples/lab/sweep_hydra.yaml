seed: 1
epochs: 6
optimizer:
  lr: 0.1
model:
  hidden: 64
