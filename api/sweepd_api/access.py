"""Who may come in.

The token may do everything. A browser trades it, or a short-lived code, for a cookie that may only read:
so a link that leaks cannot run code, and another site cannot act through the browser. Codes and cookies
are signed with the token, which every replica shares, so nothing is stored.
"""

import hmac
import time

CODE_SECONDS = 15 * 60
SESSION_SECONDS = 30 * 24 * 3600


class Access:
    def __init__(self, token: str) -> None:
        self._token = token
        # Cookies ignore the port, so two servers on one host need different names.
        self.cookie_name = f"sweepd_{self._signature('cookie', '')[:8]}"

    def is_token(self, offered: str) -> bool:
        return _same(offered, self._token)

    def new_code(self) -> str:
        return self._issue("code", CODE_SECONDS)

    def is_code(self, offered: str) -> bool:
        return self._verify("code", offered)

    def new_session(self) -> str:
        return self._issue("session", SESSION_SECONDS)

    def is_session(self, offered: str) -> bool:
        return self._verify("session", offered)

    def _issue(self, purpose: str, seconds: int) -> str:
        expiry = f"{int(time.time()) + seconds:x}"  # short, so that a link fits on one line
        return f"{expiry}-{self._signature(purpose, expiry)}"

    def _verify(self, purpose: str, offered: str) -> bool:
        expiry, _, signature = offered.partition("-")
        return _same(signature, self._signature(purpose, expiry)) and int(expiry, 16) > time.time()

    def _signature(self, purpose: str, expiry: str) -> str:
        return hmac.digest(self._token.encode(), f"{purpose}:{expiry}".encode(errors="replace"), "sha256").hex()[:20]


def _same(offered: str, expected: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), expected.encode())
