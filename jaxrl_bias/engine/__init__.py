"""From configurations to results. docs/architecture.md follows one run through these modules."""
