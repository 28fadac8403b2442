"""A web application that keeps an array and grows a dict with each request."""

import numpy  # type: ignore[import-not-found]

arrays: list[object] = []
sessions: dict[str, str] = {}


def application(_environment, start_response):
    arrays.append(numpy.ones(12_500))
    for _ in range(200):
        sessions[f"session {len(sessions)}"] = str(len(sessions)) * 40
    start_response("200 OK", [("Content-Length", "2")])
    return [b"ok"]
