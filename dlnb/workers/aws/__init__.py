"""The calls to AWS that launch, list, stop and terminate workers."""
