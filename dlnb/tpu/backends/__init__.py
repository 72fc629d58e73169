"""What differs between JAX and TensorFlow."""
