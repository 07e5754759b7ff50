# Continue from the newest good checkpoint, mid-epoch if need be, or else start.
policy: auto
path: null # a checkpoint to continue
every_n_steps: null # checkpoints come at each epoch's start, at a stop, and this often
every_n_seconds: 600
stop_timeout: 60 # seconds after a stop signal, within which the job ends
background: auto # training goes on while a copy of the state is written, where memory allows
