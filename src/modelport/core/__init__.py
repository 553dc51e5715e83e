"""Values shared by the server and its workers. No I/O; Python 3.9, stdlib and numpy only."""
