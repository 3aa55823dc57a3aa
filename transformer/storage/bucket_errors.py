"""What an error of gcsfs or s3fs means. They have no classes in common, and neither need be installed."""

import errno
from typing import Any

PASSING_STATUSES = {408, 409, 410, 429, 499, 500, 502, 503, 504}  # 409 is a race, and 410 a broken upload
PASSING_S3_CODES = {"RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}  # all are 400s
# Errors without a status, by the name of a base class.
PASSING_CLASSES = {
    *("ConnectionError", "TimeoutError", "SSLError", "IncompleteRead", "JSONDecodeError"),  # Python's
    *("ClientError", "RequestException"),  # aiohttp's and requests'
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore's
    *("ChecksumError", "FlexibleChecksumError"),
    *("TransportError", "CredentialRetrievalError", "MetadataRetrievalError"),  # on the way to a new token
}
CREDENTIAL_CLASSES = {"GoogleAuthError", "NoCredentialsError", "PartialCredentialsError", "SSOError", "PermissionError"}


def _chain(error: BaseException) -> list[BaseException]:
    """The clients wrap errors, and the one inside says more."""
    return [error] if error.__cause__ is None else [error, *_chain(error.__cause__)]


def _classes(error: BaseException) -> set[str]:
    return {base.__name__ for link in _chain(error) for base in type(link).__mro__}


def _s3_answer(error: BaseException) -> dict[str, Any]:
    answers = (getattr(link, "response", None) for link in _chain(error))
    return next((answer for answer in answers if isinstance(answer, dict)), {})


def status(error: BaseException) -> int | None:
    """The HTTP status, if a server answered."""
    if answer := _s3_answer(error):
        return answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    for link in _chain(error):
        if isinstance(link, OSError) and str(link).startswith("Forbidden"):  # gcsfs keeps only this word of a 403
            return 403
        # Not aiohttp's errors, which have the code 400 for an answer that was cut short.
        if type(link).__module__.startswith(("gcsfs.", "google.")) and isinstance(getattr(link, "code", None), int):
            return link.code  # type: ignore[attr-defined]
    return None


def _is_revoked(error: BaseException) -> bool:
    """Whether Google's token server gave a reason of its own, such as invalid_grant, or wants a new login."""
    inner = _chain(error)[-1]
    has_reason = any(isinstance(each, dict) for each in inner.args) and not getattr(inner, "retryable", True)
    return has_reason or "ReauthFailError" in _classes(error)


def may_pass(error: BaseException) -> bool:
    """Whether the same request may succeed later. An unknown error does not count, so that a run stops on it."""
    code = status(error)
    if code is None:
        return bool(_classes(error) & PASSING_CLASSES)
    if code == 401 and "Invalid Credentials" in str(error):  # gcsfs says so for every token that it fails to refresh
        return not _is_revoked(error)
    return code in PASSING_STATUSES or _s3_answer(error).get("Error", {}).get("Code") in PASSING_S3_CODES


def translate(error: BaseException, url: str) -> OSError:
    code, inner = status(error), _chain(error)[-1]
    cause = str(inner).strip()[:300] or type(inner).__name__
    if isinstance(error, FileNotFoundError | FileExistsError):
        return error
    if code == 412:  # s3fs knows it only by a field that some servers leave out
        return FileExistsError(errno.EEXIST, "The object exists", url)
    if code in (401, 403) or _classes(error) & CREDENTIAL_CLASSES:
        advice = "Check this machine's credentials, and their rights to list, read, write and delete there"
        return PermissionError(errno.EACCES, f"Access to {url} was refused ({cause}). {advice}.")
    if may_pass(error):
        return OSError(errno.EIO, f"{url} cannot be reached ({cause}).")
    return OSError(errno.EIO, f"A request for {url} failed ({cause}).")
