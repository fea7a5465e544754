"""The `torchbeast.core` of 2019. docs/migration.md lists what differs."""
