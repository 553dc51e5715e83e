"""The engine: it loads models, schedules their requests and supervises their workers."""
