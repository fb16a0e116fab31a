"""The Celery application and its tasks."""

import gc
import os
from collections.abc import Sequence
from functools import cache

import psycopg
from celery import Celery, current_task
from kombu import Exchange, Queue
from psycopg.rows import TupleRow
from psycopg.types.string import ByteaBinaryLoader

import weather

QUEUE = os.environ["PEER_NAME"] + ".tasks"
SELECT = "SELECT id, name, amount, created_at, note FROM src"

# MessagePack has no decimal or time, so these two stay in PostgreSQL's binary form throughout.
type Row = tuple[int, str, bytes, bytes, str | None]

app = Celery(broker=os.environ["CHUNKLINE_BROKER_URL"])
app.conf.update(
    task_queues=[
        Queue(QUEUE, Exchange("amq.direct"), QUEUE, queue_arguments={"x-queue-type": "quorum"})
    ],
    task_default_queue=QUEUE,
    broker_transport_options={"confirm_publish": True},
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    task_serializer="msgpack",
    accept_content=["msgpack"],
    task_ignore_result=True,
    worker_enable_remote_control=False,
    # Workers are suspended between jobs.
    broker_heartbeat=0,
)

# Rows are many small objects with no cycles, so frequent garbage collection would find nothing.
gc.set_threshold(1_000_000)


def connect() -> psycopg.Connection[TupleRow]:
    connection = psycopg.connect(os.environ["CHUNKLINE_DATABASE_URL"], autocommit=True)
    for type_name in "numeric", "timestamptz":
        connection.adapters.register_loader(type_name, ByteaBinaryLoader)
    return connection


get_connection = cache(connect)


@app.task
def copy_rows(rows: Sequence[Row]) -> None:
    statement = "COPY dst FROM STDIN (FORMAT binary)"
    with get_connection().cursor() as cursor, cursor.copy(statement) as copy:
        copy.set_types(["int8", "text", "bytea", "bytea", "text", "text"])
        for row in rows:
            copy.write_row((*row, row[1].upper()))
    report_done()


@app.task
def copy_range(first: int, last: int) -> None:
    query = f"{SELECT} WHERE id BETWEEN %s AND %s"
    copy_rows.run(get_connection().execute(query, (first, last), binary=True).fetchall())


@app.task(
    rate_limit=os.environ.get("PEER_RATE"),
    autoretry_for=(weather.HttpStatusError,),
    retry_backoff=True,
    retry_backoff_max=4,
    max_retries=100,
)
def fetch_forecast(api: str, key: str, issue: str, nx: int, ny: int) -> None:
    get_connection().execute(weather.UPSERT, weather.fetch_cell(api, key, issue, nx, ny))
    report_done()


def report_done() -> None:
    """Notifies the launcher, which is cheaper than a result backend."""
    get_connection().execute("SELECT pg_notify('done', %s)", (current_task.request.id,))
