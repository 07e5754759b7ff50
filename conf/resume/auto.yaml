# Continue from the newest good checkpoint, mid-epoch if need be, or else start.
policy: auto
path: null # a checkpoint to continue
fork: null # a checkpoint from which to start a new run, under this command's settings
skip_steps: null # [first,last]: steps whose batches are not trained on
accept_changes: false # go on with other data, or after the resume's check has failed
accept_edits: null # [project.metrics]: modules whose edits do not make a finished run train anew
every_n_steps: null # checkpoints come at each epoch's start, at a stop, and this often
every_n_seconds: 600
keep_every_n_steps: null # checkpoints/step-000500.ckpt and so on, which are never removed
stop_timeout: 60 # seconds after a stop signal, within which the job ends
background: auto # training goes on while a copy of the state is written, where memory allows
