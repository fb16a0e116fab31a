"""Splits each order's amount into weekly instalments, to the cent."""

import json
import sys
from datetime import date, timedelta
from decimal import Decimal
from typing import Any


def instalments(order: dict[str, Any]) -> list[dict[str, str]]:
    cents, weeks = int(Decimal(order["amount"]) * 100), order["weeks"]
    if weeks < 1:
        raise ValueError(f"an order cannot be paid in {weeks} weeks")
    if cents == 0:
        return []
    first = date.fromisoformat(order["ordered_on"])
    return [
        {
            "amount": str(Decimal((cents + week) // weeks).scaleb(-2)),
            "due_on": str(first + timedelta(weeks=week)),
        }
        for week in range(weeks)
    ]


for line in sys.stdin:
    request = json.loads(line)
    try:
        response = {"id": request["id"], "rows": instalments(request["item"])}
    except (TypeError, ValueError) as error:
        response = {"id": request["id"], "error": str(error)}
    sys.stdout.write(json.dumps(response) + "\n")
