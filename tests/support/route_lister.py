"""Run `modelport`, and write each route and gRPC method that it sets up to the file in $ROUTES."""

import os
import sys

os.environ["MODELPORT_COMPILED"] = "0"  # whose classes cannot be patched

from modelport.cli.main import main
from modelport.transport.grpc.router import GrpcRouter
from modelport.transport.http.router import Router


def listing(claim, line):
    def listed(table, *arguments):
        with open(os.environ["ROUTES"], "a") as file:
            print(*line(*arguments), file=file)
        return claim(table, *arguments)

    return listed


Router._claim = listing(Router._claim, lambda method, path, *_: (method, path))
GrpcRouter._claim = listing(GrpcRouter._claim, lambda path, *_: ("gRPC", path))
sys.exit(main())
