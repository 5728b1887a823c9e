"""The dataset: how it is accumulated, stored, migrated and merged."""
