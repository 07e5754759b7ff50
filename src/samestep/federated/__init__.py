"""Federated training: a `Server` runs rounds by sending `Message`s to `Client`s, here or through Flower."""
