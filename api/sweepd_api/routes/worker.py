"""What workers call. Each request may be repeated, and is applied once."""

from typing import Annotated, Any

from fastapi import APIRouter, Header, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from sweepd.errors import Refused
from sweepd.protocol import (
    MAX_FILE_BYTES,
    Batch,
    Claim,
    ClaimRequest,
    Digest,
    Finish,
    Label,
    NewCheckpoint,
    Presence,
    Receipt,
)
from sweepd_api.queue import checkpoints, claims, leases, presence, results, writes
from sweepd_api.routes import transfers
from sweepd_api.routes.context import WORKERS, ThisServer

_STALE: dict[int | str, dict[str, Any]] = {409: {"description": "The attempt is over, and nothing was changed."}}
Attempt = Annotated[Label, Header(alias="Sweepd-Attempt", description="The attempt's token.")]

router = APIRouter(prefix="/worker", tags=["worker"], dependencies=[WORKERS])


@router.post("/presence", status_code=204)
def announce_worker(server: ThisServer, news: Presence) -> None:
    """Says that a worker has started, is leaving, or has a problem of its own."""
    presence.announce(server.store, news)
    if news.leaving:
        leases.release(server.store, news.worker)


@router.post("/claim")
def claim_trial(server: ThisServer, request: ClaimRequest) -> Claim:
    """Takes a trial under a lease, if there is one to take."""
    return claims.claim(server.store, server.files, request, server.lease)


@router.post("/report", responses=_STALE)
def report_progress(server: ThisServer, batch: Batch) -> Receipt:
    """Stores reports and output, renews the lease, and says whether the trial must stop."""
    return writes.report(server.store, batch, server.lease)


@router.put(
    "/files/{file_id}",
    status_code=204,
    max_body_size=MAX_FILE_BYTES,
    responses=_STALE,
    openapi_extra=transfers.TAKES_A_FILE,
)
async def upload_file(server: ThisServer, request: Request, file_id: Digest, token: Attempt) -> None:
    """One file of a checkpoint or of `trial.dir`. It is kept only if it hashes to `file_id`."""
    await run_in_threadpool(checkpoints.held_trial, server.store, token)
    with server.files.draft(transfers.declared_size(request)) as draft:
        await transfers.receive(request, draft)
        if draft.id != file_id:
            raise Refused("The file does not match its hash, so it was damaged on the way; send it again.", 422)
        trial = await run_in_threadpool(checkpoints.held_trial, server.store, token)
        await run_in_threadpool(draft.publish, checkpoints.path_in(server.files, trial, file_id))


@router.get("/files/{file_id}", response_class=FileResponse, responses=_STALE | transfers.GIVES_A_FILE)
def download_checkpoint_file(server: ThisServer, file_id: Digest, token: Attempt) -> FileResponse:
    path = checkpoints.path_in(server.files, checkpoints.held_trial(server.store, token), file_id)
    return transfers.send(path, "The server lacks one of its files.")


@router.post("/checkpoint", status_code=204, responses=_STALE)
def save_checkpoint(server: ThisServer, news: NewCheckpoint) -> None:
    """Makes uploaded files the point that the trial would resume from."""
    checkpoints.save(server.store, server.files, news)


@router.post("/finish", status_code=204, responses=_STALE)
def finish_trial(server: ThisServer, message: Finish) -> None:
    """Ends the attempt, with the trial's outcome or by handing it back."""
    results.finish(server.store, server.files, message, server.lease)
