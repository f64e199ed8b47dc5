# The strong baseline: warm-up, last stride 1, batch-norm neck, label smoothing and random erasing.
model:
  name: resnet50
  last_stride: 1
  neck: True

data:
  sources: [market1501]
  targets: [market1501]
  transforms: [random_flip, random_crop, random_erase]
  save_dir: log/strong_baseline_market1501

sampler:
  train_sampler: RandomIdentitySampler
  num_instances: 4

loss:
  name: triplet
  softmax:
    label_smooth: True
  triplet:
    weight_x: 1.0

train:
  lr: 0.00035
  batch_size: 64
  lr_scheduler: multi_step
  stepsize: [40, 70]
  warmup_epoch: 10
  max_epoch: 120

test:
  dist_metric: cosine

fusion:
  enabled: True
