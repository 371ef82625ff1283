"""What `Fit`, `Bootstrap` and `Posterior` share: tables, figures, files and provenance."""
