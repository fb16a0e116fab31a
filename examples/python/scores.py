"""Requests each customer's score. Any SDK could replace urllib."""

import json
import os
import sys
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def request_score(customer: dict[str, Any]) -> dict[str, Any]:
    url = f"{os.environ['SCORING_URL']}/score/{customer['id']}"
    headers = {"Authorization": f"Bearer {os.environ['SCORING_KEY']}"}
    try:
        with urlopen(Request(url, headers=headers)) as response:
            return {"rows": [{"score": json.load(response)["score"]}]}
    except HTTPError as error:
        if error.code == 429:
            return {"throttle": str(error), "delay": error.headers["Retry-After"]}
        return {"retry" if error.code >= 500 else "error": str(error)}
    except OSError as error:
        return {"retry": str(error)}


for line in sys.stdin:
    request = json.loads(line)
    print(json.dumps({"id": request["id"]} | request_score(request["item"])))
