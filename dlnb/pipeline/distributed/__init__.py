"""The engine that runs stages in processes, on this machine or on a cluster.

The driver is the kernel, or worker 0 of a detached job. It runs the training loop and sends requests to the ranks.
`plan.ranks` lists the ranks in use, replica by replica, and each replica has `plan.lanes` of them. The rank at position
n of its replica runs stage n, and under the interleaved schedule also every `plan.lanes`-th stage after it.
"""
