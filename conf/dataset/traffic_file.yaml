# @package _global_
# Your own readings: a CSV, Parquet, .npz or .h5 file, wide or long. See docs/traffic.md.
defaults:
  - override /model: stid

dataset:
  _target_: samestep.tasks.traffic.datasets.traffic_file
  path: null
  split: [0.7, 0.1, 0.2]  # shares of the windows, in time order
  input_steps: 12
  output_steps: 12
  mask_zeros: false  # true: a label of 0 is an outage, and counts in no loss or metric
  overlap: null  # true: neighbouring splits share target rows, as in the benchmarks
  only: null  # a list of the sensors to keep
  channels: null  # several readings of each sensor: [in, out] for the columns north_in, north_out and so on
  holidays: null  # dates that count as Sundays, such as ["2024-12-25"]
  # For a file without timestamps:
  start: null  # the first row's time, such as 2012-03-01
  interval: null  # such as 5min
  # For a file that leaves something open; a message then names the setting:
  columns: null  # the sensors to use; in a long file, the column of readings
  sensor_column: null  # in a long file, the column of sensor ids, or a list such as [station, direction]
  time_columns: null  # those that hold the time, such as [Date, Hour] or [Yr, M, D, HH, MM]
  time_format: null  # how they spell it, joined by spaces, such as "%d.%m.%Y %H:%M"
  resample: null  # for irregular times: the interval to average over, such as 15min
  timezone: null  # of the local clock, such as America/Los_Angeles
  day_first: null  # true if 01/03/2012 is in March
  decimal: null  # point or comma
  missing: []  # what marks a missing reading besides empty cells and NA, such as [ERR, -1]
  allow_negative: null  # true: a few negative values are readings, and no markers
  duplicates: null  # first or last: the row to keep when two of one time differ
  empty_rows: null  # skip or missing: what an empty row is when there are no timestamps
