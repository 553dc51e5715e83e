"""Read the gateway's config files into its settings."""
