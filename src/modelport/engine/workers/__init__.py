"""The processes that run models: starting, supervising and stopping them."""
