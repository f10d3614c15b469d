"""Shares one job's denoiser calls between the engines of a host.

The *owner* has the job. A *helper* is an idle engine that computes calls for it, holds no lease and writes nothing.
A *team* is the GPUs that run one call together. An *arrangement* says how many teams there are and how large, and a
*lineup* is an arrangement with its helpers.

In the owner:   shared_jobs   Lets helpers in, and gives each job an executor.
                executor      Decides at each call what to share, by the modules below.
                pool, remote  One attempt's helpers; one of them, and the order that it has.
                prediction    The step's next call.
                warm_ups      A new helper's first call, which is compared with the owner's.
                planner       Chooses the lineup, by what each arrangement has gained.
                lineup, team  Run calls, and fall back on the owner's own GPU.
In a helper:    helper_loop   Carries out the owner's orders.
In both:        channel, messages, group_member
"""
