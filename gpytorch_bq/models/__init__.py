"""Models: `BQModel`, the adapter for stock models, and classical rules."""
