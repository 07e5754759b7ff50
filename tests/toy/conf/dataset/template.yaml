_target_: toy.template.Points
data_dir: ${paths.outputs}/../points
batch_size: 8
split: { sizes: [36, 11, 13] }
