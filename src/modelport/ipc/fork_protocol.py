"""The messages between the server and a fork server."""

import struct

MESSAGE = struct.Struct("<BQi")  # type, the server's number for the worker, exit code or pid

FORK = 1  # to the fork server, with two descriptors: the channel and the shared memory
KILL = 2  # to the fork server
EXITED = 3  # to the server
FORKED = 4  # to the server; if it failed, with the negated errno in the place of a pid

MORE_MODULES = "-"  # among those that a fork server is to import: further names follow on its input
