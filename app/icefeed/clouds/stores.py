"""Picks the store of a URL."""

from icefeed.clouds.aws.access import AwsAccess
from icefeed.storage.files import is_s3
from icefeed.storage.local import LocalStore
from icefeed.storage.store import Store


def store_for(url: str, access: AwsAccess) -> Store:
    if not is_s3(url):
        return LocalStore()
    from icefeed.clouds.aws.s3 import S3Store  # boto3 takes half a second to import.

    return S3Store(access)
