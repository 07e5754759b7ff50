"""`resume.fork`: a new run from another's checkpoint, under changed settings."""
