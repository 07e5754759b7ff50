# @package _global_
# The language reference that comes with Python, with no download.
defaults:
  - override /model: gpt

dataset:
  _target_: samestep.tasks.language.data.python_docs
  cache: ${paths.cache}
  tokenizer: ${oc.select:model.name,bytes}
  end_token: null
  context: 128
  val:
    share: 0.1
