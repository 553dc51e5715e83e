"""The messages between the server and a template process."""

import struct

MESSAGE = struct.Struct("<BQi")  # kind, the server's number for the worker, exit code or pid

FORK = 1  # to the template, with two descriptors: the channel and the shared memory
KILL = 2  # to the template
EXITED = 3  # to the server
FORKED = 4  # to the server; if it failed, with the negated errno in the place of a pid

MORE_MODULES = "-"  # among those that a template is to import: further names follow on its input
