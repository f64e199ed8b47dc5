# Σ-net's Table 1, "+prior": class priors under the GM loss.
model:
  name: sigma_resnet50
  last_stride: 1

sigma:
  head: none

data:
  sources: [dukemtmcreid]
  targets: [dukemtmcreid]
  transforms: [random_flip, random_crop, random_erase]
  save_dir: log/sigma_dukemtmcreid_prior

sampler:
  train_sampler: RandomIdentitySampler

loss:
  name: gm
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
  dist_metric: cosine
