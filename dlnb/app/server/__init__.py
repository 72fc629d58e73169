"""The Jupyter server's half of the extension. labextension/src/lab/server.ts is the other end of its routes."""

from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    from dlnb.app.server import routes

    routes.add_to(server)
