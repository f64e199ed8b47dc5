# Σ-net's section 4.2 and the last row of its Table 2. docs/sigma.md has the keys of the others.
model:
  name: sigma_resnet50
  last_stride: 1

sigma:
  published: True

data:
  type: video
  sources: [mars]
  targets: [mars]
  transforms: [random_flip, random_crop, random_erase]
  save_dir: log/sigma_mars

video:
  seq_len: 4

sampler:
  train_sampler: RandomIdentitySampler

loss:
  name: distribution
  distribution:
    weight_kl: 0.001
    weight_t: 1.0
  triplet:
    weight_x: 1.0

train:
  lr: 0.00035
  batch_size: 16
  lr_scheduler: multi_step
  stepsize: [70, 140, 210, 310]
  gamma: 0.3333
  warmup_epoch: 10
  max_epoch: 400

test:
  dist_metric: euclidean  # Eq. 8
