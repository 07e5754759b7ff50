"""Federated training: a `Server` runs rounds by sending `Message`s to `Client`s, here or through Flower.

Start reading at `study.py`. Nothing else imports this package, except for one branch in `commands/train.py`.
"""
