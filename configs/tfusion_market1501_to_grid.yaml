# TFusion's Table 1: Market-1501 to GRID.
# The recipe is that of the authors' code. docs/papers.md lists what differs.
model:
  name: siamese_resnet50

data:
  sources: [market1501]
  targets: [grid]
  combineall: True  # every labelled image of the source
  folds: 10
  height: 224
  width: 224
  transforms: [random_flip, random_crop]
  save_dir: log/tfusion_market1501_to_grid

loss:
  name: siamese
  softmax:
    label_smooth: False
  siamese:
    softmax_epochs: 40
    softmax_dropout: 0.5
    dropout: 0.9
    weight_id: 0.5
    positive_fraction: 0.2
    pairs_per_epoch: 16500

train:
  optim: sgd
  lr: 0.001
  weight_decay: 0.0
  batch_size: 32  # 16 pairs
  max_epoch: 60  # 40 on shuffled images, then 20 on pairs
  stepsize: [60]  # a constant learning rate
  print_freq: 200

test:
  dist_metric: cosine

fusion:
  enabled: True
  method: paper

adapt:  # the incremental optimisation step; `adapt.method ''` leaves it out
  method: rank
  rounds_after_source: 3
  published: True
  triplets: 8000  # five epochs of 1,600
  frozen_fraction: 0.667
