"""The scheduling of stateful models, whose requests form sequences."""
