"""Reads deploy/, so that tests start programs with the options that a cluster would give them."""

import yaml
from conftest import ROOT

RESOURCES = [resource for path in sorted((ROOT / "deploy").glob("*.yaml")) for resource in yaml.safe_load_all(path.read_text())]


def resource(kind, name):
    (found,) = (each for each in RESOURCES if (each["kind"], each["metadata"]["name"]) == (kind, name))
    return found


def container(kind, name):
    (found,) = resource(kind, name)["spec"]["template"]["spec"]["containers"]
    return found


def arguments(kind, name, *, without):
    """A container's arguments, less those that start with any of these."""
    return [word for word in container(kind, name)["args"] if not word.startswith(without)]
