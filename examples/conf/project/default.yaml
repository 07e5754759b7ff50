# @package _global_
defaults:
  - override /logger: none
