# TFusion's Table 1: CUHK01 to Market-1501.
# The recipe is that of the authors' code. docs/papers.md lists what differs.
model:
  name: siamese_resnet50

data:
  sources: [cuhk01]
  targets: [market1501]
  combineall: True  # every labelled image of the source
  height: 224
  width: 224
  transforms: [random_flip, random_crop]
  save_dir: log/tfusion_cuhk01_to_market1501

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
  window: 700.0  # frames, as in the authors' code

adapt:  # the incremental optimisation step; `adapt.method ''` leaves it out
  method: rank
  rounds_after_source: 3
  published: True
  triplets: 82500  # five epochs of 16,500
  frozen_fraction: 0.667
