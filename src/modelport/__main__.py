"""`python -m modelport`."""

import sys

from modelport.cli.main import main

sys.exit(main())
