"""Runs a job for each line of standard input, and prints its duration in seconds."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from tasks import SELECT, app, connect, copy_range, copy_rows, fetch_forecast, get_connection

type JobRequest = dict[str, str]
type Call = tuple[str, tuple[object, ...]]

# Smaller chunks are split from a page of this many rows.
MIN_PAGE_ROWS = 1000


def generate_row_calls(request: JobRequest) -> Iterator[Call]:
    size, after = int(request["size"]), int(request.get("after", 0))
    query = f"{SELECT} WHERE id > %s ORDER BY id LIMIT {max(size, MIN_PAGE_ROWS)}"
    while page := get_connection().execute(query, (after,), binary=True).fetchall():
        after = page[-1][0]
        for chunk in batched(page, size, strict=False):
            yield copy_rows.name, (chunk,)


def generate_range_calls(request: JobRequest) -> Iterator[Call]:
    size, after = int(request["size"]), int(request.get("after", 0))
    [(max_id,)] = get_connection().execute("SELECT max(id) FROM src")
    for first in range(after + 1, max_id + 1, size):
        yield copy_range.name, (first, first + size - 1)


def generate_weather_calls(request: JobRequest) -> Iterator[Call]:
    for cell in get_connection().execute("SELECT nx, ny FROM cells"):
        yield fetch_forecast.name, (request["api"], request["key"], request["issue"], *cell)


def send_call(call: Call) -> str:
    # Celery would otherwise format the rows for its log.
    return app.send_task(*call, argsrepr="...").id


def run_job(request: JobRequest) -> None:
    generators = {
        "rows": generate_row_calls,
        "ranges": generate_range_calls,
        "weather": generate_weather_calls,
    }
    calls = generators[request["mode"]](request)
    threads = int(request.get("publishers", 1))
    # Each publish waits for its confirm, while the next chunks are read.
    with connect() as listener, ThreadPoolExecutor(threads) as publishers:
        listener.execute("LISTEN done")
        pending = set(publishers.map(send_call, calls, buffersize=2 * threads))
        notifications = listener.notifies()
        while pending:
            pending.discard(next(notifications).payload)
        notifications.close()


print("is ready", file=sys.stderr)
for line in sys.stdin:
    started_at = time.perf_counter()
    run_job(dict(setting.split("=", 1) for setting in line.split()))
    print("result:", time.perf_counter() - started_at, file=sys.stderr)
