"""Text-to-image person retrieval: given a description, rank a gallery of people. See docs/retrieval.md."""
