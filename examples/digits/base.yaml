# What every experiment on the digits shares.
dataset:
  import: digits_factories:dataset
  train_split: train
  eval_split: val
  batch_size: 64
  nb_threads: 0
model:
  criterion:
    name: cross_entropy
  metric:
    name: accuracy
    topk: [1, 3]
engine:
  print_freq: 100
  saving_criteria: [loss:min, accuracy_top1:max]
misc:
  seed: 1
views:
  items:
    - training/epoch/loss+validation/loss
    - training/epoch/accuracy_top1+validation/accuracy_top1
