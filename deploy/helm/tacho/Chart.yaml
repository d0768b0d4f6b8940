apiVersion: v2
name: tacho
description: An OpenAI-compatible gateway that measures every request
type: application
version: 0.1.0
appVersion: 0.1.0
# For the preStop hook that sleeps with no shell.
kubeVersion: ">=1.30.0-0"
