"""`--http-workers`: processes that hold the callers' connections, in front of the main one."""
