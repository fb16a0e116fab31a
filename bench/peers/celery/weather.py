"""One cell's forecast, from the API to the columns of its rows."""

from collections import defaultdict
from datetime import datetime
from typing import Any

import urllib3

CATEGORIES = "TMP", "TMX", "REH", "UUU"
# KMA's sentinel for a missing value has at least this magnitude.
MISSING_THRESHOLD = 900

UPSERT = """
    INSERT INTO forecast
    SELECT %(nx)s, %(ny)s, %(issued_at)s, *
    FROM unnest(%(times)s, %(TMP)s::float8[], %(TMX)s::float8[], %(REH)s::float8[],
                %(UUU)s::float8[])
    ON CONFLICT (nx, ny, forecast_at) DO UPDATE
    SET (issued_at, temperature_c, max_temperature_c, humidity_pct, wind_east_ms) =
        (excluded.issued_at, excluded.temperature_c, excluded.max_temperature_c,
         excluded.humidity_pct, excluded.wind_east_ms)
"""

http = urllib3.PoolManager(maxsize=64, retries=False, timeout=30)


class HttpStatusError(Exception):
    pass


def fetch_cell(api: str, key: str, issue: str, nx: int, ny: int) -> dict[str, Any]:
    """Returns the parameters of UPSERT."""
    query = {"serviceKey": key, "dataType": "JSON", "numOfRows": "9999"}
    query |= {"base_date": issue[:8], "base_time": issue[8:], "nx": str(nx), "ny": str(ny)}
    response = http.request("GET", f"{api}/getVilageFcst", fields=query)
    if response.status != 200:
        raise HttpStatusError(response.status)

    times: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for item in response.json()["response"]["body"]["items"]["item"]:
        if (
            item["category"] in CATEGORIES
            and abs(value := float(item["fcstValue"])) < MISSING_THRESHOLD
        ):
            times[item["fcstDate"] + item["fcstTime"]][item["category"]] = value
    columns = {code: [values.get(code) for values in times.values()] for code in CATEGORIES}
    timestamps = [parse_kst(time) for time in times]
    return {"nx": nx, "ny": ny, "issued_at": parse_kst(issue), "times": timestamps, **columns}


def parse_kst(time: str) -> datetime:
    return datetime.strptime(f"{time}+0900", "%Y%m%d%H%M%z")
