"""An S3 server (MinIO) on a host of its own, and the settings by which Spark reaches it.

`make s3` fetches the server and Hadoop's S3A connector. SeaweedFS would not do: unlike S3, it goes
on listing a folder for some seconds after its last object is deleted.
"""

import os
from pathlib import Path

from pyarrow.fs import FileSelector, FileType, S3FileSystem

from tests.cluster.hosts import Lan
from tests.cluster.remote import RemotePython
from tests.processes import ROOT
from tests.spark.faults import eventually

BUCKET = "bucket"
_SERVER = ROOT / "build/s3/server/bin/minio"
_JARS = ROOT / "build/s3/connector/sagemaker_pyspark/jars"
_ENDPOINT, _KEY, _SECRET = "http://store:9000", "test-key", "test-secret"
_S3A = {
    "endpoint": _ENDPOINT,
    "path.style.access": "true",
    "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
    "access.key": _KEY,
    "secret.key": _SECRET,
    # The connector is older than Spark's Hadoop, whose defaults have units that it cannot read.
    "connection.establish.timeout": 30_000,
    "connection.timeout": 200_000,
    "multipart.purge.age": 86_400,
    "threads.keepalivetime": 60,
}


def is_installed() -> bool:
    return _SERVER.exists() and bool(_jars())


def spark_conf() -> dict[str, object]:
    """Return the settings that give a session `s3a://` paths on the server."""
    classes = {f"spark.{side}.extraClassPath": ":".join(_jars()) for side in ("driver", "executor")}
    return classes | {f"spark.hadoop.fs.s3a.{key}": value for key, value in _S3A.items()}


class Store:
    """Starts the server with an empty `BUCKET`, which it reads and writes without Hadoop."""

    def __init__(self, lan: Lan) -> None:
        host = lan.boot("store")
        settings = {"ROOT_USER": _KEY, "ROOT_PASSWORD": _SECRET, "BROWSER": "off", "UPDATE": "off"}
        environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
        host.start(_SERVER, "server", "--certs-dir=certs", "objects", env=environment)
        assert eventually(lambda: "API:" in host.log.read_text(), 120)
        self._client = RemotePython(host, os.environ | {"AWS_EC2_METADATA_DISABLED": "true"})
        self._client.call(_make_bucket)

    def write(self, key: str, content: bytes) -> None:
        self._client.call(_write, key, content)

    def read(self, folder: str) -> dict[str, bytes]:
        """Return all objects under a folder, by their paths within it."""
        return self._client.call(_read, folder)


def _jars() -> list[str]:
    return [str(jar) for name in ("hadoop-aws", "*-sdk-bundle") for jar in _JARS.glob(f"{name}-*")]


def _files() -> S3FileSystem:
    server = {"endpoint_override": _ENDPOINT, "region": "us-east-1", "allow_bucket_creation": True}
    return S3FileSystem(access_key=_KEY, secret_key=_SECRET, **server)


def _make_bucket() -> None:
    _files().create_dir(BUCKET)


def _write(key: str, content: bytes) -> None:
    with _files().open_output_stream(f"{BUCKET}/{key}") as stream:
        stream.write(content)


def _read(folder: str) -> dict[str, bytes]:
    files, root = _files(), f"{BUCKET}/{folder}"
    found = files.get_file_info(FileSelector(root, allow_not_found=True, recursive=True))
    paths = [entry.path for entry in found if entry.type == FileType.File]
    return {str(Path(path).relative_to(root)): files.open_input_file(path).read() for path in paths}
