"""From the config to the data, the model and the Trainer."""
