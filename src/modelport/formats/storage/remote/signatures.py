"""Tell the part of a URL's query that names a resource from the part that only grants access."""

from urllib.parse import unquote

_V4 = "algorithm credential date expires signedheaders signature security-token content-sha256"
_AZURE = (
    "sig sv ss srt sp se st spr sip sr si sdd ses skoid sktid skt ske sks skv skdutid saoid suoid "
    "sduoid scid"
)
# The parameters by which each kind of signed URL is known, and all those of its signature.
_SCHEMES = (
    ({"x-amz-signature"}, {f"x-amz-{name}" for name in _V4.split()}),
    ({"x-goog-signature"}, {f"x-goog-{name}" for name in _V4.split()}),
    ({"awsaccesskeyid", "signature"}, {"expires", "x-amz-security-token"}),
    ({"googleaccessid", "signature"}, {"expires"}),
    ({"key-pair-id", "signature"}, {"expires", "policy", "hash-algorithm"}),  # CloudFront
    ({"sig", "sv"}, set(_AZURE.split())),
)


def unsigned(query: str) -> str:
    """The query without a signature of S3, Google Cloud Storage, CloudFront or Azure."""
    pairs = [(unquote(pair.partition("=")[0]).lower(), pair) for pair in query.split("&") if pair]
    names = {name for name, _ in pairs}
    signature = {name for marks, rest in _SCHEMES if marks <= names for name in marks | rest}
    return "&".join(pair for name, pair in pairs if name not in signature)
