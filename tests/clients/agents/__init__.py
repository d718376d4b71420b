"""Real coding agents and SDKs, each through a loop of tool calls.

Each is installed apart, into KODKOD_CLIENTS. It then runs with an empty environment and home, beside the server, in a
network namespace that has only loopback. That needs `unshare` and `ip`, and the agents need `npm`.
"""
