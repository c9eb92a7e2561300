"""Random conversations through the proxy, with every answer compared with a cold run on a second server."""
