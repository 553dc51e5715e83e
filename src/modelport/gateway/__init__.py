"""Route OpenAI requests to other servers: keys, limits, balancing and failover."""
