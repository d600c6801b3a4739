"""Cuts Dynamo's graph into stretches that can be recorded."""
