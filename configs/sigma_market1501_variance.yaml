# Σ-net's Table 1, "+variance": the full model, in its published form.
model:
  name: sigma_resnet50
  last_stride: 1

sigma:
  published: True

data:
  sources: [market1501]
  targets: [market1501]
  transforms: [random_flip, random_crop, random_erase]
  save_dir: log/sigma_market1501_variance

sampler:
  train_sampler: RandomIdentitySampler

loss:
  name: distribution
  distribution:
    weight_kl: 0.001

train:
  lr: 0.00035
  batch_size: 64
  lr_scheduler: multi_step
  stepsize: [40, 70]
  warmup_epoch: 10
  max_epoch: 120

test:
  dist_metric: euclidean  # Eq. 8
