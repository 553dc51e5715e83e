"""Stand-ins for the modules that other servers' models import. On a worker's path only."""
