"""The API of the 2019 TorchBeast, as adapters. Only the commands may import it."""
