"""The container's health check: exits non-zero unless /health answers 200."""

import sys
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000, timeout=8)
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
