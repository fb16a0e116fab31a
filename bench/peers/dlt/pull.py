"""Appends the simulator's tickets to the PostgreSQL table `tickets`.

Usage: pull.py API_URL PAGE_SIZE
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

import dlt
import pyarrow as pa  # type: ignore[import-untyped]
from dlt.sources.rest_api import rest_api_source
from dlt.sources.rest_api.typing import RESTAPIConfig

SETTINGS = {
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "DATA_WRITER__DISABLE_COMPRESSION": "true",
    # Each file is loaded by its own thread.
    "DATA_WRITER__FILE_MAX_ITEMS": "100000",
}

TICKET_SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "subject": pa.string(),
        "status": pa.string(),
        "priority": pa.int64(),
        "amount": pa.decimal128(10, 2),
        "updated_at": pa.timestamp("us", "UTC"),
    }
)


def convert_page(records: list[dict[str, Any]]) -> Iterator[pa.Table]:
    """Yields `records` as an Arrow table, which dlt does not normalize row by row."""
    yield pa.Table.from_pylist(records).cast(TICKET_SCHEMA)


def pull_tickets(api_url: str, page_size: int) -> None:
    config: RESTAPIConfig = {
        "client": {
            "base_url": api_url,
            "auth": {"type": "bearer", "token": os.environ["CHUNKLINE_SECRET_CRM_KEY"]},
            "paginator": {"type": "cursor", "cursor_path": "next_cursor", "cursor_param": "cursor"},
        },
        "resources": [
            {
                "name": "pages",
                "endpoint": {
                    "path": "tickets",
                    "params": {"limit": page_size},
                    "data_selector": "data",
                },
            }
        ],
    }
    # dlt accepts only the scheme `postgresql`.
    database_url = os.environ["CHUNKLINE_DATABASE_URL"].replace("postgres:", "postgresql:", 1)
    pipeline = dlt.pipeline(
        "tickets", destination=dlt.destinations.postgres(database_url), dataset_name="public"
    )
    pipeline.run(
        rest_api_source(config).resources["pages"] | dlt.transformer(convert_page, name="tickets"),
        write_disposition="append",
        loader_file_format="csv",
    )


if __name__ == "__main__":
    os.environ.update(SETTINGS)
    pull_tickets(sys.argv[1], int(sys.argv[2]))
