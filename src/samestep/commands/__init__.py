"""What the commands do. Start reading at `train.py`."""
