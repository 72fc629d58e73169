"""Runs functions and cells on the workers, in processes that stay alive."""
