"""All that only `modelport torchserve` and `modelport kserve` need: TorchServe's control plane."""
