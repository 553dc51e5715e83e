"""The package index that CA_REPOSITORY_ARN names, as SageMaker's containers use it."""

import os
import re
from urllib.parse import quote

from modelport.core.errors import SetupError, clip
from modelport.formats.storage.remote import store

_NAME = "CA_REPOSITORY_ARN"


def pip_variables() -> dict[str, str]:
    """Return the index as a variable, since other users could read its token in an argument."""
    arn = os.environ.get(_NAME, "").strip()
    if not arn:
        return {}
    match = re.fullmatch(r"arn:[^:]+:codeartifact:([^:]+):([^:]+):repository/([^/]+)/(.+)", arn)
    if not match:
        raise SetupError(
            f"{_NAME} is `{clip(arn)}`; "
            "expected arn:aws:codeartifact:REGION:ACCOUNT:repository/DOMAIN/NAME"
        )
    try:
        from botocore import exceptions, session
    except ImportError:
        raise store.missing_extra(_NAME, "botocore", "s3") from None
    domain = {"domain": match[3], "domainOwner": match[2]}
    try:
        client = session.get_session().create_client("codeartifact", match[1])
        token = client.get_authorization_token(**domain)["authorizationToken"]
        endpoint = client.get_repository_endpoint(**domain, repository=match[4], format="pypi")
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise SetupError(f"{_NAME} cannot be reached: {clip(error, 300)}") from None
    scheme, _, rest = endpoint["repositoryEndpoint"].rstrip("/").partition("://")
    return {"PIP_INDEX_URL": f"{scheme}://aws:{quote(token, safe='')}@{rest}/simple/"}
