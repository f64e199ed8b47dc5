# The baseline of sigma_market1501_small.yaml: a batch-norm neck, but no priors and no variance.
model:
  name: osnet_x0_25
  neck: True

data:
  sources: [market1501]
  targets: [market1501]
  height: 128
  width: 64
  transforms: [random_flip, random_crop, random_erase]
  save_dir: log/baseline_market1501_small

loss:
  name: softmax

train:
  optim: adamw
  lr: 0.004
  weight_decay: 0.05
  batch_size: 64
  max_epoch: 24
  warmup_epoch: 3
  lr_scheduler: cosine
  print_freq: 100

test:
  dist_metric: cosine
