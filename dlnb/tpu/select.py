"""Chooses the backend that Keras is set to use."""

import keras

from dlnb.tpu.backend import Backend


def current_backend() -> Backend:
    if keras.backend.backend() == "jax":
        from dlnb.tpu import on_jax

        return on_jax
    from dlnb.tpu import on_tensorflow

    return on_tensorflow
