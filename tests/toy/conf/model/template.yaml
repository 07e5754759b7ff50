_target_: toy.template.Classifier
optimizer: { _target_: torch.optim.Adam, _partial_: true, lr: 0.01, weight_decay: 0.0 }
scheduler: { _target_: torch.optim.lr_scheduler.ReduceLROnPlateau, _partial_: true, patience: 5 }
net: { _target_: toy.template.dense, width: 8 }
