# @package _global_
# HZMetro: passengers per 15 minutes out of and into 80 metro stations in Hangzhou, over 25 days.
defaults:
  - traffic_file

dataset:
  path: ${paths.data}/hzmetro.csv # docs/traffic.md has its layout
  channels: [out, in]
  holidays: ["2019-01-01"]
  split: [0.72, 0.08, 0.2] # 18, 2 and 5 days
  input_steps: 4
  output_steps: 4
  mask_zeros: true
