# Central training.
