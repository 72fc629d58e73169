"""Runs Google's TPU compiler, which takes StableHLO and says whether it compiles and fits. It needs no Keras."""
