# From ImageNet weights to Market-1501, with no person label anywhere.
# torchreid downloads the weights, unless model.load_weights names their file.
model:
  name: osnet_x0_25

data:
  targets: [market1501]
  height: 256
  width: 128
  save_dir: log/adapt_market1501_imagenet

adapt:
  method: contrast
  half_size: 0.62  # the first 22 rounds need no detail, and run three times as fast

loss:
  softmax:
    label_smooth: True

sampler:
  num_instances: 4

train:
  optim: adamw  # from this start, Muon on shuffled images gains nothing
  weight_decay: 0.05
  max_epoch: 36

fusion:
  rerank: True
