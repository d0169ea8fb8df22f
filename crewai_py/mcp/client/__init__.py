"""The MCP client.

servers      what users declare: a command or a URL
base         what they do with either, and what a run does
session      one user's use of a server: time limits, reconnection, errors
connection   the handshake, and what differs between the eras
transport    requests matched with their replies, over `stdio` or `http`

All from `session` down runs on the one event loop of `home`.
"""
