"""How the workers of one host agree on who helps with whose job. Their engines then exchange its calls directly.

board      where they meet: a folder of notices, each with slots
requester  the busy worker's side: it posts a notice for each job that can use help, and keeps to the job's `gpus`
offerer    the idle worker's side: it takes a slot, loads the model if that pays, and leaves when work arrives
defaults   what holds when FARM_SPLIT_SECONDS is unset
"""
