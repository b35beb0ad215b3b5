"""Errors, in OpenAI's form."""

from typing import Any

Json = dict[str, Any]


class Refusal(Exception):
    """Ends a request. Its message may quote the request, so it goes to the client and never to the log."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self)[:1000], "type": kind, "param": self.param, "code": self.code}}
