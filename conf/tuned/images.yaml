# The presets of data=images. any_data.yaml explains the sections.

recipe=fast net=convnet:
  net: {widths: [32, 64, 96]}
  augmentation: {shift: 2, views: 4}
  auxiliary: {source: synthetic, synthetic_rows: 2000, batch_share: 0.3}
  ensemble: {epochs: null, steps: 300, min_epochs: 6, batch_size: 128}
  model: {epochs: null, steps: 600, min_epochs: 8, batch_size: 128}
