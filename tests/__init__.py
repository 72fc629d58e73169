"""A regular package, since IPython 7 puts a `tests` of its own on sys.path, which would hide a namespace package."""
