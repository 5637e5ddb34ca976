"""Skips the requests with which boto3 would change S3. Downloads stay real."""

import re
from typing import Any

from ..events import SkippedSave
from ..patching import substitute
from ..record import Record

_CHANGING = re.compile("Abort|Complete|Copy|Create(Bucket|Multipart)|Delete|Put|Rename|Upload")


def keep_unchanged(record: Record) -> None:
    def requesting(request: Any, client: Any, /, operation_name: str, api_params: Any) -> Any:
        is_s3 = client.meta.service_model.service_name == "s3"
        if not (is_s3 and _CHANGING.match(operation_name)):
            return request(client, operation_name, api_params)
        record.write(SkippedSave("files on s3://"))
        tag = {"ETag": '"skipped"'}
        return tag | {
            "UploadId": "skipped",
            "CopyObjectResult": tag,
            "CopyPartResult": tag,
            "Deleted": api_params.get("Delete", {}).get("Objects", []),
            "ResponseMetadata": {"HTTPStatusCode": 200, "HTTPHeaders": {}},
        }

    substitute("botocore.client:BaseClient._make_api_call", requesting)
    # On AWS's GPU instances it would send files through a native library.
    substitute("boto3.s3.transfer:_should_use_crt", lambda *_: False)
