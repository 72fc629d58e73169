"""The code that differs between Keras's JAX and TensorFlow backends."""
