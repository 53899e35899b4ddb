"""S3, Google Cloud Storage and Azure's blobs.

obstore reads only under the options that are named here. Any other may ask for something that
it would leave undone, such as a certificate, a proxy or a key for encryption.
"""

import asyncio
import re
import time
from collections.abc import Mapping
from typing import Any

from jaxdata.storage.clients.base import Changed, Client, Target, with_proxies
from jaxdata.storage.clients.native import Route
from jaxdata.storage.clients.web import range_headers, range_of
from jaxdata.storage.retry import CONNECTIONS, headers_of, status_of

_AMAZON = re.compile(r"https://s3(\.[a-z]+(-[a-z]+)+-\d+)?\.amazonaws\.com")
_S3_OPTIONS = {
    *("anon", "key", "secret", "token", "username", "password", "profile", "endpoint_url"),
    *("use_ssl", "requester_pays", "version_aware", "cache_regions", "region_name"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
    *("max_pool_connections", "connect_timeout", "read_timeout", "retries"),
}
_GOOGLE_OPTIONS = {"token", "project", "access", "endpoint_url", "requester_pays", "version_aware"}
_AZURE_OPTIONS = {
    *("account_name", "account_key", "account_host", "connection_string", "sas_token", "anon"),
    *("credential", "client_id", "client_secret", "tenant_id"),
}
_AZURE_SCOPE = "https://storage.azure.com/.default"
_TOKEN_MARGIN_SECONDS = 120


class S3(Client):
    needs = ("s3fs", "s3")

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        super().__init__(root, options)
        self.system.retries = 1  # Its own tries, and botocore's, would not obey Retry-After.
        nested = {"client_kwargs", "config_kwargs"}
        names = {*options, *(name for key in nested for name in options.get(key) or ())}
        self._is_plain = names <= _S3_OPTIONS | nested
        self._region: str | None = None
        self._finding_region = asyncio.Lock()

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        config = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        return given | {"config_kwargs": config | dict(given.get("config_kwargs") or {})}

    async def listing(self, folder: str, start: str) -> Any:
        return await self.system._lsdir(folder, refresh=True, prefix=start)

    async def read(self, target: Target, start: int, end: int) -> bytes:
        bucket, key, version = self.system.split_path(target.url)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{end - 1}"}
        request |= {"VersionId": version} if version else {}
        request |= {"IfMatch": target.version} if target.version else {}
        try:
            reply = await self.system._call_s3("get_object", **request, **self.system.req_kw)
        except OSError as error:
            if status_of(error) in (412, 416):
                raise Changed from None
            raise
        try:
            return bytes(await reply["Body"].read())
        finally:
            reply["Body"].close()

    async def route(self, target: Target, length: int) -> Route | None:
        bucket, key, version = self.system.split_path(target.url)
        if not self._is_plain or bucket.startswith("arn:"):
            return None
        client = await self.system.set_session()
        endpoint = client.meta.endpoint_url
        is_amazon = bool(_AMAZON.fullmatch(endpoint))
        region = await self._region_of(bucket) if is_amazon else client.meta.region_name
        settings = {
            "bucket": bucket,
            "region": region,
            "endpoint": f"https://s3.{region}.amazonaws.com" if is_amazon else endpoint,
            "request_payer": bool(self.system.req_kw),
            "skip_signature": not (credentials := client._request_signer._credentials),
        }
        if credentials:
            # botocore renews them when it is time, and new ones make a new store.
            name, secret, token = (await credentials.get_frozen_credentials())[:3]
            settings |= {"access_key_id": name, "secret_access_key": secret, "session_token": token}
        options = {"version": version, "if_match": target.version}
        return Route("S3Store", settings, key, {k: v for k, v in options.items() if v})

    async def _region_of(self, bucket: str) -> str:
        """obstore follows no redirect to another region. Even a refusal names the right one."""
        async with self._finding_region:
            if self._region is None:
                try:
                    reply = await self.system._call_s3("head_bucket", Bucket=bucket)
                    headers = reply["ResponseMetadata"]["HTTPHeaders"]
                except PermissionError as error:
                    headers = headers_of(error)
                self._region = headers.get("x-amz-bucket-region", "us-east-1")
            return self._region


class GoogleStorage(Client):
    needs = ("gcsfs", "gcs")
    version_keys = ("generation",)

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        return with_proxies(given, "session_kwargs")

    async def listing(self, folder: str, start: str) -> Any:
        return await self.system._ls(folder, detail=True, prefix=start)

    async def read(self, target: Target, start: int, end: int) -> bytes:
        system, generation = self.system, target.version or None
        if await self._needs_grpc(target):
            return bytes(await system._cat_file(target.url, start, end, generation=generation))
        try:
            headers = system._get_headers(range_headers(start, end, encoded=target.encoded))
        except Exception as error:  # They were good for the listing, so this may well pass.
            reason = error.__cause__ or error
            raise ConnectionError(f"the credentials could not be renewed ({reason})") from None
        # gcsfs's own call would inflate the reply and hide its headers. Before 2026.7, it would
        # also drop the generation. One that has been replaced is reported as missing.
        async with (await system._set_session()).get(
            system.url(target.url).partition("&generation=")[0],
            params=system._get_params({"generation": generation}),
            headers=headers,
            auto_decompress=False,
        ) as reply:
            return await range_of(reply, target.size, start, end)

    async def route(self, target: Target, length: int) -> Route | None:
        system = self.system
        if self.options.keys() - _GOOGLE_OPTIONS or await self._needs_grpc(target):
            return None
        headers = {"Accept-Encoding": "gzip" if target.encoded else "identity"}
        system.credentials.apply(headers)  # which renews the token when it is time
        if project := system._get_params({}).get("userProject"):
            headers["x-goog-user-project"] = project
        bucket, key, _ = system.split_path(target.url)
        settings = {"bucket": bucket, "base_url": system._location, "skip_signature": True}
        options = {"version": target.version} if target.version else {}
        return Route("GCSStore", settings, key, options, headers)

    async def _needs_grpc(self, target: Target) -> bool:
        """Zonal buckets do, which only newer gcsfs knows."""
        is_zonal = getattr(self.system, "_is_zonal_bucket", None)
        return bool(is_zonal and await is_zonal(self.system.split_path(target.url)[0]))


class Azure(Client):
    needs = ("adlfs", "azure")
    version_keys = ("etag",)
    _token: Any = None

    async def info(self, url: str) -> Any:
        return await self.system._info(url, refresh=True)

    async def read(self, target: Target, start: int, end: int) -> bytes:
        from azure.core import MatchConditions

        container, key, version = self.system.split_path(target.url)
        blob = self.system.service_client.get_blob_client(container, key)
        pin = {"etag": _quoted(target.version), "match_condition": MatchConditions.IfNotModified}
        try:
            reply = await blob.download_blob(
                start, end - start, version_id=version, decompress=False, retry_total=0, **pin
            )
            return bytes(await reply.readall())
        except Exception as error:
            if status_of(error) in (412, 416):
                raise Changed from None
            raise

    async def route(self, target: Target, length: int) -> Route | None:
        container, key, version = self.system.split_path(target.url)
        if self.options.keys() - _AZURE_OPTIONS or version:
            return None
        service = self.system.service_client
        endpoint, _, signature = service.url.partition("?")
        settings = {"container_name": container, "account_name": service.account_name}
        settings["endpoint"] = endpoint.rstrip("/")
        if signature:
            settings["sas_key"] = signature
        elif account_key := getattr(service.credential, "account_key", None):
            settings["account_key"] = account_key
        elif hasattr(service.credential, "get_token"):
            if not self._token or self._token.expires_on < time.time() + _TOKEN_MARGIN_SECONDS:
                self._token = await service.credential.get_token(_AZURE_SCOPE)
            settings["token"] = self._token.token
        else:
            settings["skip_signature"] = True
        return Route("AzureStore", settings, key, {"if_match": _quoted(target.version)})


def _quoted(etag: str) -> str:
    """Azure's listings leave the quotes out."""
    return etag if etag.startswith('"') else f'"{etag}"'
