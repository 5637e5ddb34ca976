"""Constructed: an asynchronous fsspec file system, as s3fs is, that prints each change."""

import io

import fsspec
from fsspec.asyn import AsyncFileSystem

FILES = {"b/run/step-1000.pt": b"weeks", "b/run/step-2000.pt": b"months", "b/data/0": b"tokens"}


class Bucket(AsyncFileSystem):
    protocol = "bucket"

    async def _info(self, path, **_):
        path = self._strip_protocol(path)
        if path in FILES:
            return {"name": path, "type": "file", "size": len(FILES[path])}
        if any(name.startswith(f"{path}/") for name in FILES):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    async def _ls(self, path, detail=False, **_):
        path = (await self._info(path))["name"]
        inside = (name for name in FILES if f"{name}/".startswith(f"{path}/"))
        names = sorted({"/".join(name.split("/")[: path.count("/") + 2]) for name in inside})
        return [await self._info(name) for name in names] if detail else names

    def _open(self, path, mode="rb", **_):
        if mode != "rb":
            print("WROTE bucket", path, flush=True)
            return io.BytesIO()
        return io.BytesIO(FILES[self.info(path)["name"]])

    async def _cat_file(self, path, **_):
        return FILES[self._strip_protocol(path)]

    async def _change(self, path, *_, **__):
        print("WROTE bucket", path, flush=True)

    _pipe_file = _put_file = _rm_file = _cp_file = _mkdir = _makedirs = _change


fsspec.register_implementation("bucket", Bucket)
