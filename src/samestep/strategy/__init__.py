"""Lightning's steps on virtual devices: which ones a run has, and how the real devices take turns."""
