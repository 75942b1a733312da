"""The chat page: static files that lie beside this one."""

from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse

_SCRIPTS = ("chat", "client", "markdown", "plots")
# By path: the file and its type. They hold nothing of the server's, so they need no key.
FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
PATHS = (*FILES, "/v1")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_routes(app: FastAPI) -> None:
    async def send_file(request: Request) -> Response:
        name, media_type = FILES[request.scope["route"].path]
        return Response(files(__name__).joinpath(name).read_bytes(), headers=_HEADERS, media_type=media_type)

    @app.get("/v1", include_in_schema=False)
    async def send_to_page() -> Response:
        """This is the address that the server prints, and so the one that people click."""
        return RedirectResponse("./")

    for path in FILES:
        app.add_api_route(path, send_file, methods=["GET", "HEAD"], include_in_schema=False)
