"""Chooses the backend that Keras is set to use."""

import keras

from dlnb.tpu.backends.interface import Backend


def current_backend() -> Backend:
    if keras.backend.backend() == "jax":
        from dlnb.tpu.backends import jax_backend

        return jax_backend
    from dlnb.tpu.backends import tf_backend

    return tf_backend
