"""`%%gpipe` and `dlnb.pipelined`: stages, recomputation and offloading under the user's own loop or trainer."""
