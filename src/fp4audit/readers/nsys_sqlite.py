"""Reads the SQLite export of an Nsight Systems report, from version 2023 on."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fp4audit.errors import InputError, UnrelatedFileError
from fp4audit.readers import nsys_joins
from fp4audit.readers.nsys_joins import Calls, GraphNodes
from fp4audit.readers.progress import Progress, ignore
from fp4audit.readers.sqlite_columns import Database, open_database
from fp4audit.readers.trace import (
    ABSENT,
    WAITING_CALLS,
    Column,
    Kernels,
    Numbering,
    Ranges,
    Trace,
    distinct,
)

SCHEMA_MAJOR = "3"
METADATA = ("META_DATA_EXPORT", "EXPORT_META_DATA")  # the second is the older name
STRINGS = "StringIds"
KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"  # holds driver calls too
GRAPH_NODES = "CUDA_GRAPH_NODE_EVENTS"
WHOLE_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
NVTX = "NVTX_EVENTS"
DIAGNOSTICS = "DIAGNOSTIC_EVENT"

# The columns that are read, which are all that a scrubbed export keeps.
COLUMNS = {
    **dict.fromkeys(METADATA, "name value"),
    KERNELS: "start end deviceId streamId globalPid correlationId graphNodeId demangledName",
    CALLS: "start end globalTid correlationId nameId",
    GRAPH_NODES: "start globalTid graphNodeId originalGraphNodeId",
    WHOLE_GRAPHS: "start",
    NVTX: "start end eventType text textId globalTid endGlobalTid",
    STRINGS: "id value",
    DIAGNOSTICS: "severity text",
    "TARGET_INFO_GPU": "id name computeMajor computeMinor",
    "TARGET_INFO_CUDA_DEVICE": "pid cudaId gpuId",
}

NAMES_A_WAIT = " OR ".join(f"value GLOB '{name}*'" for name in WAITING_CALLS)
_MARK, _PUSH_POP, _START_END = 34, 59, 60
_WARNING, _ERROR = 2, 3
# Only a certain loss counts. Most warnings are harmless: each helper process without CUDA draws
# three, and "not all events might have been collected" follows any recording that is stopped early.
LOST_EVENTS = re.compile(
    r"CUPTI dropped [1-9]"
    r"|CUPTI events dropped:\s*[1-9]"
    r"|(?:couldn't|cannot) allocate CUPTI buf"
    r"|\b[1-9]\d* (?:CUDA|CUPTI|NVTX) (?:events|records) (?:were )?(?:lost|dropped)",
    re.IGNORECASE,
)


def read(path: Path, progress: Progress = ignore) -> Trace:
    """The kernels and NVTX ranges of an export. The file is never written to."""
    with open_database(path, progress) as export, ThreadPoolExecutor(1) as helper:
        version = _product_version(path, export)
        reading = helper.submit(_ranges, export)
        kernel_names, kernels = _kernels(export)
        range_names, ranges = reading.result()
        last = max(column.max(initial=0) for column in (kernels.end, ranges.start, ranges.end))
        ranges.end[ranges.end == ABSENT] = last + 1  # never closed
        gpu, compute_capability = _gpu(export)
        return Trace(
            kernel_names=kernel_names,
            kernels=kernels,
            range_names=range_names,
            ranges=ranges,
            gpu=gpu,
            compute_capability=compute_capability,
            producer=f"Nsight Systems {version}".strip(),
            gaps=_gaps(export),
        )


def read_waits(path: Path) -> Column:
    """`Trace.waits`. It takes another pass over the calls, which only a run of `check` needs."""
    with open_database(path) as export:
        names = export.rows(STRINGS, "CAST(id AS INT)", f"WHERE {NAMES_A_WAIT}")
        where = " OR ".join(f"nameId = {number}" for (number,) in names)
        if not where:
            return Trace.empty().waits
        thread, *span = export.columns(CALLS, ["globalTid", "start", "[end]"], where=f"({where})")[
            0
        ]
        return np.array([nsys_joins.pid(thread), *span])


def _product_version(path: Path, export: Database) -> str:
    """The version of nsys, after checking that the file is an export in a schema that we know."""
    if not any(map(export.has, (*METADATA, STRINGS, KERNELS, NVTX))):
        raise UnrelatedFileError(f"{path}: a SQLite file, but not an Nsight Systems export")
    metadata = {
        name: str(value) for table in METADATA for name, value in export.rows(table, "name, value")
    }
    schema = metadata.get("EXPORT_SCHEMA_VERSION", SCHEMA_MAJOR)
    if schema.partition(".")[0] != SCHEMA_MAJOR:
        raise InputError(
            f"{path}: export schema {schema} is not supported; fp4audit reads"
            f" {SCHEMA_MAJOR}.x, which Nsight Systems 2023 to 2026 write"
        )
    return ".".join(metadata.get("EXPORT_PRODUCT_VERSION", "").split(".")[:3])


def _kernels(export: Database) -> tuple[list[str], Kernels]:
    node_columns = ["globalTid", "graphNodeId", "originalGraphNodeId", "start"]
    nodes = GraphNodes(*export.columns(GRAPH_NODES, node_columns).columns)
    wanted = ["demangledName", "globalPid", "start", "[end]", "correlationId"]
    if len(nodes.node) and "graphNodeId" in export.column_names(KERNELS):
        wanted.append("graphNodeId")
    name, process, start, end, correlation, *node = export.columns(KERNELS, wanted).columns
    names, name = _resolve(export, name)
    np.maximum(end, start, out=end)  # a kernel that was still running has no end

    # Half of all calls only ask the driver about a kernel.
    queries = export.rows(STRINGS, "CAST(id AS INT)", "WHERE value GLOB 'cuKernel[GS]et*' AND id")
    others = " AND ".join(f"nameId IS NOT {number}" for (number,) in queries) or "true"
    columns = ["globalTid", "correlationId", "start"]
    calls = Calls(*export.columns(CALLS, columns, where=others).columns)
    process = nsys_joins.fill_in_process(process, calls)
    thread, launched = nsys_joins.launches(process, correlation, calls)
    time = launched
    if node:
        capture_thread, capture_time = nsys_joins.captures(process, node[0], nodes)
        # For a graph built before recording began, the ranges around its launch are all there is.
        captured = capture_thread != ABSENT
        thread = np.where(captured, capture_thread, thread)
        time = np.where(captured, capture_time, launched)
    return names, Kernels(name, nsys_joins.pid(process), start, end, launched, thread, time)


def _ranges(export: Database) -> tuple[list[str], Ranges]:
    (thread, start, end, name), names = export.columns(
        NVTX,
        ["globalTid", "start", f"CASE eventType WHEN {_MARK} THEN start ELSE [end] END"],
        text=f"ifnull(text, (SELECT value FROM {STRINGS} WHERE id = textId))",
        where=f"(eventType IN ({_PUSH_POP}, {_MARK}) OR eventType = {_START_END}"
        " AND (endGlobalTid IS NULL OR endGlobalTid = globalTid))",
    )
    return names, Ranges(name, nsys_joins.pid(thread), thread, start, end)


def _resolve(export: Database, ids: Column) -> tuple[list[str], Column]:
    """The distinct strings that `ids` refer to, and for each id its index among them."""
    known = distinct(ids)
    listed = ",".join(map(str, known.tolist()))
    values = dict(export.rows(STRINGS, "id, CAST(value AS TEXT)", f"WHERE id IN ({listed})"))
    strings = Numbering[str]()
    numbers = np.array([strings[values.get(each) or ""] for each in known.tolist()], np.int64)
    return list(strings), numbers[np.searchsorted(known, ids)]


def _optional(export: Database, table: str, column: str) -> str:
    """The column's name, or NULL where this version of nsys lacks it."""
    return column if column in export.column_names(table) else "NULL"


def _gpu(export: Database) -> tuple[str | None, str | None]:
    """The name and compute capability of the GPU that ran the first kernel, else of the first."""
    table = "TARGET_INFO_GPU"
    major, minor = (_optional(export, table, column) for column in ("computeMajor", "computeMinor"))
    gpus = {
        gpu_id: (name, capability)
        for gpu_id, name, capability in export.rows(
            table, f"id, CAST(name AS TEXT), {major} || '.' || {minor}", "ORDER BY id"
        )
    }
    # A kernel holds its process's CUDA ordinal, which CUDA_VISIBLE_DEVICES remaps.
    ordinals = {
        (pid, ordinal): gpu_id
        for pid, ordinal, gpu_id in export.rows("TARGET_INFO_CUDA_DEVICE", "pid, cudaId, gpuId")
    }
    device = _optional(export, KERNELS, "deviceId")
    for pid, ordinal in export.rows(KERNELS, f"(globalPid >> 24) & 0xFFFFFF, {device}", "LIMIT 1"):
        if (gpu_id := ordinals.get((pid, ordinal), ordinal)) in gpus:
            return gpus[gpu_id]
    return next(iter(gpus.values()), (None, None))


def _gaps(export: Database) -> list[tuple[str, str]]:
    gaps = []
    if export.rows(WHOLE_GRAPHS, "1", "LIMIT 1"):
        lack = "CUDA graphs were traced as a whole, which hides the kernels in them."
        gaps.append((lack, "Capture again with `nsys profile --cuda-graph-trace=node`."))
    diagnostics = export.rows(
        DIAGNOSTICS,
        "DISTINCT CAST(text AS TEXT)",
        f"WHERE severity IN ({_WARNING}, {_ERROR}) AND text IS NOT NULL",
    )
    if losses := [text for (text,) in diagnostics if LOST_EVENTS.search(text)]:
        first_sentence = " ".join(losses[0].split()).partition(".")[0]
        fix = "Capture fewer steps, and synchronize the GPU before the capture stops."
        gaps.append((f"Nsight Systems lost events ({first_sentence}).", fix))
    return gaps
