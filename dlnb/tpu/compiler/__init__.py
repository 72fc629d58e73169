"""Google's TPU compiler, which takes StableHLO and says whether it fits. Nothing here imports Keras."""
