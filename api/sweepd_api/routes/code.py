"""The archives of code that sweeps run. The server stores them and never unpacks them."""

import io
import zipfile

from fastapi import APIRouter, Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from sweepd.errors import Refused
from sweepd.protocol import CodeReceipt
from sweepd.shipping import MAX_CODE_BYTES
from sweepd_api.routes.context import ThisServer, require_token

MAX_ARCHIVE_BYTES = MAX_CODE_BYTES * 11 // 10  # with room for the zip's own records
_ZIP = {"application/zip": {"schema": {"type": "string", "format": "binary"}}}

router = APIRouter(prefix="/code", tags=["code"], dependencies=[Depends(require_token)])


@router.post(
    "",
    status_code=201,
    max_body_size=MAX_ARCHIVE_BYTES,
    openapi_extra={"requestBody": {"required": True, "content": _ZIP}},
)
async def upload_code(server: ThisServer, request: Request) -> CodeReceipt:
    """The body is a zip archive of the code folder. Its id is its SHA-256."""
    archive = await request.body()
    await run_in_threadpool(_check, archive)
    return CodeReceipt(id=await run_in_threadpool(server.files.put, archive))


@router.get("/{code_id}", response_class=FileResponse, responses={200: {"content": _ZIP}})
def download_code(server: ThisServer, code_id: str) -> FileResponse:
    path = server.files.find(code_id)
    if path is None:
        raise Refused("The server has no such code archive; submit the sweep again, or check SWEEPD_FILES.", 404)
    return FileResponse(path, media_type="application/zip")


def _check(archive: bytes) -> None:
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as opened:
            size = sum(member.file_size for member in opened.infolist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise Refused("The body is not a zip archive; send the code folder zipped, as the raw body.", 422) from None
    if size > MAX_ARCHIVE_BYTES:
        raise Refused(f"The archive unpacks to more than {MAX_CODE_BYTES / 1e6:.0f} MB; keep data out of it.", 413)
