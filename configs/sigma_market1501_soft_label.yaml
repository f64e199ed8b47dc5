# Σ-net's Table 1, "+soft label", with "+reranking" as the row k_reciprocal.
model:
  name: sigma_resnet50
  last_stride: 1

sigma:
  published: True

data:
  sources: [market1501]
  targets: [market1501]
  transforms: [random_flip, random_crop, random_erase]
  save_dir: log/sigma_market1501_soft_label

sampler:
  train_sampler: RandomIdentitySampler

loss:
  name: distribution
  distribution:
    weight_kl: 0.001
  soft_labels:
    after_epoch: 120

train:
  lr: 0.00035
  batch_size: 64
  lr_scheduler: multi_step
  stepsize: [40, 70]
  warmup_epoch: 10
  max_epoch: 140

test:
  dist_metric: euclidean  # Eq. 8
  rerank: True
