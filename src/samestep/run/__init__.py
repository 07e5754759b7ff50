"""From a command line to a finished run. The only package that knows Hydra."""
