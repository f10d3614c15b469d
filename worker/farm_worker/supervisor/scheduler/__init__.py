"""Which jobs this worker takes, and which of them have the GPU.

policy      decides, as pure functions: the order of jobs, preemption, model switches and batching
poller      reads the queue, asks the policy, and carries out its answer
admission   lets claimed attempts into the engine
gpu_meter   charges their time, to them and to their accounts' fair_share
backlog     says when too many are fetching or publishing for the worker to take more
"""
