# Σ-net's Table 1, "baseline": the strong baseline under cross-entropy alone.
model:
  name: resnet50
  last_stride: 1
  neck: True

data:
  sources: [market1501]
  targets: [market1501]
  transforms: [random_flip, random_crop, random_erase]
  save_dir: log/sigma_market1501_baseline

sampler:
  train_sampler: RandomIdentitySampler

loss:
  name: softmax

train:
  lr: 0.00035
  batch_size: 64
  lr_scheduler: multi_step
  stepsize: [40, 70]
  warmup_epoch: 10
  max_epoch: 120

test:
  dist_metric: cosine
