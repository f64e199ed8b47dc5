# A long adaptation with the neck, GeM pooling and hard memory update of Cluster Contrast.
# UNMEASURED: this recipe has been run on the simulator only.
# Pass the starting weights as model.load_weights.
model:
  name: osnet_x0_25
  neck: True
  pooling: gem
  gem_exponent: 1.5  # weights trained with average pooling start much worse at 3

data:
  targets: [market1501]
  save_dir: log/adapt_market1501_long

adapt:
  method: contrast
  memory_update: hard
  momentum: 0.1

sampler:
  num_instances: 8  # the hard update chooses among a cluster's images in one batch

train:
  batch_size: 128
  max_epoch: 120

test:
  eval_freq: 20

fusion:
  rerank: True
