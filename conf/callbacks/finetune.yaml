# Train the rest of the model first, and then the pretrained layers too.
finetune:
  _target_: samestep.callbacks.Finetuning
  frozen: [backbone] # names of layers, such as net.layer1
  until_epoch: 2 # null: for the whole run
