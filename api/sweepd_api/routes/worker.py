"""What workers call. Each request may be repeated, and is applied once."""

from typing import Any

from fastapi import APIRouter, Depends

from sweepd.protocol import Batch, Claim, ClaimRequest, Finish, Receipt
from sweepd_api.queue import claims, writes
from sweepd_api.routes.context import ThisServer, require_token

_STALE: dict[int | str, dict[str, Any]] = {409: {"description": "The attempt is over, and nothing was changed."}}

router = APIRouter(prefix="/worker", tags=["worker"], dependencies=[Depends(require_token)])


@router.post("/claim")
def claim_trial(server: ThisServer, request: ClaimRequest) -> Claim:
    """Takes a trial under a lease, if there is one to take."""
    return claims.claim(server.store, server.files, request, server.lease)


@router.post("/report", responses=_STALE)
def report_progress(server: ThisServer, batch: Batch) -> Receipt:
    """Stores reports and output, renews the lease, and says whether the trial must stop."""
    return writes.report(server.store, batch, server.lease)


@router.post("/finish", status_code=204, responses=_STALE)
def finish_trial(server: ThisServer, message: Finish) -> None:
    """Ends the attempt, with the trial's outcome or by handing it back."""
    writes.finish(server.store, message)
