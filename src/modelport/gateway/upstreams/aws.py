"""Find SageMaker's address and the credentials for it, as botocore does."""

import asyncio
import contextlib
import logging
import os
from typing import Any

from modelport.core.errors import SetupError, clip
from modelport.gateway.settings import Account
from modelport.gateway.upstreams.redaction import Redactor
from modelport.system.tasks import in_thread

try:
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError
except ImportError:
    raise SetupError("SageMaker routes need botocore: pip install 'modelport[gateway]'") from None

log = logging.getLogger(__name__)

_POLL_SECONDS = 5.0  # botocore renews credentials 15 minutes before they expire
_MIN_POLL_SECONDS = 0.5
_ANY_REGION = "us-west-2"  # LiteLLM's default


class Identity:
    """An AWS account's session. Requests only read `credentials`, which a thread renews."""

    def __init__(self, account: Account) -> None:
        """Raises SetupError."""
        self._session = botocore.session.Session(profile=account.profile or None)
        secrets = account.key_id, account.secret, account.token or None
        if account == Account():
            key_id, secret = (os.environ.get(f"ENV_AWS_{end}", "").strip() for end in ("AK", "SK"))
            if bool(key_id) != bool(secret):
                raise SetupError("only one of ENV_AWS_AK and ENV_AWS_SK is set; expected both")
            secrets = key_id, secret, None
        if secrets[0]:
            self._session.set_credentials(*secrets)
        self.credentials: Any = None
        self.redactor = Redactor()
        self._problem = ""
        self._stale = asyncio.Event()
        self._endpoints: dict[str, tuple[str, str | None]] = {}

    def region(self, named: str) -> str:
        """Return the route's region, or the configured one. Raises SetupError rather than guess."""
        try:
            region = named or os.environ.get("AWS_REGION", "").strip()
            region = region or self._session.get_config_variable("region")
        except BotoCoreError as error:
            raise SetupError(f"SageMaker's region cannot be found: {error}") from None
        # Where the address is set, a region only goes into the signature.
        if not region and self.endpoint(_ANY_REGION) != self.endpoint("eu-west-1"):
            raise SetupError(
                "a SageMaker route has no region; set AWS_REGION, a `region` in the AWS profile, "
                "or the route's `aws_region_name`"
            )
        return region or _ANY_REGION

    def endpoint(self, region: str) -> tuple[str, str | None]:
        """The runtime API's URL, and the file of certificates to trust. Raises SetupError."""
        if region not in self._endpoints:
            try:
                client = self._session.create_client(
                    "sagemaker-runtime", region, config=Config(signature_version=botocore.UNSIGNED)
                )
            except (BotoCoreError, ValueError) as error:
                raise SetupError(f"SageMaker's address cannot be found: {error}") from None
            bundle = self._session.get_config_variable("ca_bundle")
            self._endpoints[region] = client.meta.endpoint_url, bundle or None
        return self._endpoints[region]

    def mark_stale(self) -> None:
        """Have the credentials renewed soon, as AWS has rejected them."""
        self._stale.set()

    async def refresh(self) -> None:
        """Renew the credentials. On a failure the old ones stay, since they may still be good."""
        try:
            credentials, problem = await in_thread(self._find), ""
            if credentials != self.credentials:  # open requests were signed with the earlier ones
                self.redactor = Redactor([*credentials[:3], *(self.credentials or ())[:3]])
            self.credentials = credentials
        except Exception as error:  # each source of credentials has errors of its own
            problem = clip(error, 300) or type(error).__name__
        if problem and not self._problem:
            log.warning("No AWS credentials could be found: %s", problem)
        self._problem = problem

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_MIN_POLL_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._stale.wait()
            self._stale.clear()
            await self.refresh()

    def _find(self) -> Any:
        credentials = self._session.get_credentials()
        if credentials is None:
            raise LookupError("set ENV_AWS_AK and ENV_AWS_SK, or any source that boto3 knows")
        return credentials.get_frozen_credentials()
