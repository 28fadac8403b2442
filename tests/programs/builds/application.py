"""A web application that keeps a block for each request."""

kept: list[bytes] = []


def remember(size):
    kept.append(bytes(size))  # leaks


def application(_environment, start_response):
    remember(70_001)  # calls
    start_response("200 OK", [("Content-Length", "2")])
    return [b"ok"]
