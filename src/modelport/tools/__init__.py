"""The operator's tools. Each talks to servers as any client would."""
