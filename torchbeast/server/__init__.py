"""The processes that serve groups of envs. They never import torch."""
