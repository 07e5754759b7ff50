# @package _global_
# Your own text, streamed from plain, JSONL, Parquet or tar files: dataset.path='data/*.jsonl.gz'.
defaults:
  - override /model: gpt

dataset:
  _target_: samestep.tasks.language.data.text_files
  path: null # a file, a folder, a glob or an fsspec URL, or a list of them
  field: text # that holds a record's text
  format: null # default: by the files' names
  tokenizer: ${oc.select:model.name,bytes} # bytes, characters, or Hugging Face's by name, folder or file
  end_token: null # that follows each document. Default: the tokenizer's own
  context: 128 # in tokens
  val:
    path: null # other files to validate on
    share: 0.01 # without those, this share is held out
