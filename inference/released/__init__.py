"""Modules that have moved since a release. This folder is on the package's path, so they import as they did."""
