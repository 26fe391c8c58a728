"""The environment in which tests and benchmarks reach nothing but loopback."""

import base64
import os

AZURE_KEY = base64.b64encode(b"dummy-key-for-tests").decode()


def stay_on_loopback():
    prefixes = ("AWS_", "AZURE_", "GOOGLE_", "SPARK_", "PYSPARK_", "OPENLINEAGE_", "ICEFEED_SFTP_")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_REGION="us-east-1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_MAX_ATTEMPTS="3",  # Or each outage would be waited out for half a minute.
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        # Nothing listens here, so a client that a test forgot to point at moto stays on loopback.
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        AZURE_STORAGE_CONNECTION_STRING=f"BlobEndpoint=http://127.0.0.1:9;AccountKey={AZURE_KEY}",
        STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
        PUBSUB_EMULATOR_HOST="127.0.0.1:9",
        GCE_METADATA_HOST="127.0.0.1:9",
        NO_GCE_CHECK="true",
        OPENLINEAGE_DISABLED="true",  # Its client also looks for settings in the home folder.
        # With these, nothing in the user's own ~/.ssh is looked at.
        ICEFEED_SFTP_PASSWORD="dummy-password-for-tests",
        ICEFEED_SFTP_KNOWN_HOSTS=os.devnull,
        SPARK_LOCAL_IP="127.0.0.1",
    )
