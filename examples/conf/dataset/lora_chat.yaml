# @package _global_
defaults:
  - override /optimizer: adamw
  - override /scheduler: cosine_by_step

dataset:
  _target_: lora_chat.read
  path: ??? # a JSONL file with the "messages" of a chat on each line
  name: ${model.name}
  max_length: 1024 # tokens. A longer chat is refused, and not cut short
  fold: 0 # the tenth of the chats that validates
  folds: 10
model:
  _target_: lora_chat.Assistant
  name: HuggingFaceTB/SmolLM2-135M-Instruct # on the hub, or a folder
  rank: 8
  layers: [q_proj, v_proj] # those that get an adapter
  dropout: 0.05
  max_new_tokens: 64 # of an answer that it writes

virtual_devices: 2 # it may then go on with up to two devices
optimizer:
  lr: 5e-4
loader:
  batch_size: 8
trainer:
  max_epochs: 3
best:
  metric: loss
