"""The child process that samples the CPU, memory and GPUs."""
