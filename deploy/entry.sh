#!/bin/sh
# The image's entry point. SageMaker passes just `serve` or `train`.
case "$*" in
  serve | train) exec modelport sagemaker "$1" ;;
esac
exec modelport "$@"
