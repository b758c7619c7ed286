"""The web page, and signing in to it."""

import base64
import hashlib
import re
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from sweepd_api.access import SESSION_SECONDS
from sweepd_api.routes.context import ThisServer

WEB = Path(__file__).parents[1] / "web"

router = APIRouter(include_in_schema=False)


@router.get("/")
def page(server: ThisServer, request: Request, token: str = "", code: str = "", sweep: str = "") -> Response:
    if not (token or code):
        html = (WEB / "index.html").read_text()
        return HTMLResponse(html, headers={"Content-Security-Policy": _policy(html), "Cache-Control": "no-cache"})

    # Always a redirect, so that the secret leaves the address bar.
    view = f"#/sweeps/{sweep}" if sweep.isascii() and sweep.isalnum() else ""
    if not (session := server.access.sign_in(token.strip(), code)):
        return RedirectResponse(f"./?refused={'token' if token else 'code'}{view}", 303)
    response = RedirectResponse(f"./{view}", 303)
    response.set_cookie(
        server.access.cookie_name,
        session,
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="strict",
        secure=request.url.scheme == "https",
    )
    return response


def _policy(html: str) -> str:
    """Nothing but the server's own files, and the page's one inline import map."""
    inline = re.findall(r'<script type="importmap">(.*?)</script>', html, re.DOTALL)
    hashes = [f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" for script in inline]
    return f"default-src 'self'; script-src 'self' {' '.join(hashes)}; base-uri 'none'; frame-ancestors 'none'"
