"""The command line: the train, predict and inspect jobs. `train.py` is the place to start."""
